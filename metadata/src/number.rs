//! Formatting for the types that wrap one number, such as offsets and epochs.

/// Makes a type print as the bare number. `Debug` does so too, because logs and errors print ranges with `{:?}`, and
/// those should read as `5..9`.
macro_rules! format_as_number {
    ($name:ident) => {
        impl std::fmt::Display for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(&self.0, out)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Debug::fmt(&self.0, out)
            }
        }
    };
}

pub(crate) use format_as_number;
