"""TextWorld: text adventures that are generated and compiled as they are needed."""
