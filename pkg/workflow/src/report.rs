//! Errors as text.

use std::error::Error;
use std::fmt;

/// Shows an error with its causes, on one line.
pub struct Report<'a>(pub &'a dyn Error);

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.0.to_string();
        for cause in std::iter::successors(self.0.source(), |&error| error.source()).map(ToString::to_string) {
            // Some libraries repeat the cause in their own message.
            if !text.contains(&cause) {
                text = format!("{text}: {cause}");
            }
        }
        f.write_str(&text)
    }
}
