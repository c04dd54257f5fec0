"""Pure decisions: a snapshot and a time go in, a status and actions come out."""
