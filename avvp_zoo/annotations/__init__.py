"""Reading and writing other tools' label formats, and building a data root from labels."""
