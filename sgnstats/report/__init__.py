"""One self-contained HTML file, and tables for a paper."""
