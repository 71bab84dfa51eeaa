"""Propagation of chaos: are the entries of a matrix independent, and if not, how far from it?"""
