"""The warm start on a file of transcripts. docs/supervised.md describes it."""
