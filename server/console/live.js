// The Live view of the record viewer.
