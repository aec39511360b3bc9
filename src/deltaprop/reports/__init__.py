"""The HTML report. Sections are lists of blocks, and only `page` generates HTML."""
