"""`avvp import-features`: converting other tools' features into a stream of a data root."""
