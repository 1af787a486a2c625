"""Datasets from CSV, JSON Lines and Parquet files: texts, tables, and images with texts."""
