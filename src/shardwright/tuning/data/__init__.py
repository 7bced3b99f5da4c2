"""Reading users' data as rows of named fields. Nothing here knows a model, or imports torch."""
