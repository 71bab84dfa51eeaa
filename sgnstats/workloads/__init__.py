"""Models and data by name, and the one instrumented trainer that serves them."""
