//! Parses and compares schemas.
