//! Sizes, as people type them.

use bytesize::ByteSize;

/// A number of bytes above zero, such as `256MB`, `1.5GiB` or `1_000`.
pub(super) fn parse(text: &str) -> Option<u64> {
    text.replace('_', "").parse::<ByteSize>().ok().map(|size| size.as_u64()).filter(|&bytes| bytes > 0)
}
