"""Side-by-side timings and calibrations. Run each with python -m benchmarks.NAME."""
