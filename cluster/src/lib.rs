//! How nodes find each other, and what they say to each other.
