//! Sets of keys, written as etcd writes them.

use bytes::Bytes;

/// The keys from `start` up to but not including `end`, in byte order.
///
/// An empty `end` means `start` alone, and an `end` of one zero byte means every key from `start` on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyRange {
    pub start: Bytes,
    pub end: Bytes,
}

impl KeyRange {
    pub fn single(key: impl Into<Bytes>) -> Self {
        Self { start: key.into(), end: Bytes::new() }
    }

    pub fn new(start: impl Into<Bytes>, end: impl Into<Bytes>) -> Self {
        Self { start: start.into(), end: end.into() }
    }

    pub(crate) fn contains(&self, key: &[u8]) -> bool {
        !self.starts_after(key) && self.ends_after(key)
    }

    pub(crate) fn starts_after(&self, key: &[u8]) -> bool {
        key < &self.start[..]
    }

    pub(crate) fn ends_after(&self, key: &[u8]) -> bool {
        match &self.end[..] {
            [] => key <= &self.start[..],
            [0] => true,
            end => key < end,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.ends_after(&self.start)
    }

    /// A prefix of every key in the range: for a single key or a prefix range, all of `start`.
    pub(crate) fn shared_prefix(&self) -> &[u8] {
        let (start, end) = (&self.start[..], &self.end[..]);
        let common = start.iter().zip(end).take_while(|(a, b)| a == b).count();
        match (&start[common..], &end[common..]) {
            _ if end.is_empty() => start,
            _ if end == [0] => &[],
            ([last], [next]) if last.checked_add(1) == Some(*next) => start,
            _ => &start[..common],
        }
    }

    /// The bytes that this range carries in a request.
    pub(crate) fn size(&self) -> usize {
        self.start.len() + self.end.len()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_prefix_range_shares_its_whole_prefix() {
        assert_eq!(KeyRange::new("/pods/", "/pods0").shared_prefix(), b"/pods/");
        assert_eq!(KeyRange::new("/pods/a", "/pods/x").shared_prefix(), b"/pods/");
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(4096))]
        #[test]
        fn every_key_of_a_range_has_the_shared_prefix(
            start in vec(0..3u8, 1..4), end in vec(0..3u8, 0..4), key in vec(0..3u8, 1..5),
        ) {
            let range = KeyRange::new(start, end);
            prop_assert!(!range.contains(&key) || key.starts_with(range.shared_prefix()));
        }
    }
}
