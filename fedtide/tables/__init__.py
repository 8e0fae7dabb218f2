"""CSV and Parquet files, read as people and spreadsheets save them. Whatever is ambiguous is an error."""
