"""Reads task files and data sets into rows, and turns the rows into tasks or conversations."""
