"""The probe: measure this node's processors, and its links to a few partners."""
