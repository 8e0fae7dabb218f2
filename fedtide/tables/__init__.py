"""CSV and Parquet files, read as people and spreadsheets save them.

`files` finds the table in a file, `sheet` holds it as text, and `numbers` and `times` interpret cells.
Whatever is ambiguous raises an InputError with the file, row and column.
"""

from fedtide.tables.escaping import escape_cell, unescape_cell
from fedtide.tables.files import frame_sheet, read_sheet
from fedtide.tables.sheet import Column, Sheet, name_key

__all__ = ["Column", "Sheet", "escape_cell", "frame_sheet", "name_key", "read_sheet", "unescape_cell"]
