//! Search and tail against `consume`.
