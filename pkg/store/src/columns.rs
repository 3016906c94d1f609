//! A record as the columns of a row. Every database stores them alike, so any change here needs a new [`FORMAT`].

use bytes::Bytes;

use crate::Revision;
use crate::record::{Entry, Record, Seq};

pub(crate) const FORMAT: i64 = 1;

const PUT: i64 = 1;
const DELETE: i64 = 2;
const LEASE: i64 = 3;
const REVOKE: i64 = 4;
pub(crate) const COMPACT: i64 = 5;

/// Those that a kind does not use are NULL.
#[derive(Default)]
pub(crate) struct Columns<'a> {
    pub kind: i64,
    pub create_revision: Option<i64>,
    pub version: Option<i64>,
    pub lease: Option<i64>,
    pub ttl: Option<i64>,
    pub expires_at: Option<i64>,
    pub compact_revision: Option<i64>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Damage(pub String);

impl From<Damage> for sqlx::Error {
    fn from(damage: Damage) -> Self {
        Self::Decode(damage.into())
    }
}

fn required<T>(value: Option<T>, column: &str) -> Result<T, Damage> {
    value.ok_or_else(|| Damage(format!("a row of the log has no {column}")))
}

impl<'a> Columns<'a> {
    pub fn of(record: &'a Record) -> Self {
        let empty = Self::default();
        match *record {
            Record::Put { ref key, create_revision, version, lease, ref value, .. } => Self {
                kind: PUT,
                create_revision: Some(create_revision),
                version: Some(version),
                lease: Some(lease),
                key: Some(key),
                value: Some(value),
                ..empty
            },
            Record::Delete { ref key } => Self { kind: DELETE, key: Some(key), ..empty },
            Record::Lease { id, ttl, expires_at } => {
                Self { kind: LEASE, lease: Some(id), ttl: Some(ttl), expires_at: Some(expires_at), ..empty }
            }
            Record::Revoke { id } => Self { kind: REVOKE, lease: Some(id), ..empty },
            Record::Compact { to } => Self { kind: COMPACT, compact_revision: Some(to), ..empty },
        }
    }

    /// A put's `value` may have been left unread, but never its length.
    pub fn into_entry(self, seq: Seq, revision: Revision, value_len: Option<i64>) -> Result<Entry, Damage> {
        let key = || required(self.key, "key").map(Bytes::copy_from_slice);
        let record = match self.kind {
            PUT => Record::Put {
                key: key()?,
                create_revision: required(self.create_revision, "create_revision")?,
                version: required(self.version, "version")?,
                lease: required(self.lease, "lease")?,
                value: Bytes::copy_from_slice(self.value.unwrap_or_default()),
                value_len: required(value_len.and_then(|len| len.try_into().ok()), "value")?,
            },
            DELETE => Record::Delete { key: key()? },
            LEASE => Record::Lease {
                id: required(self.lease, "lease")?,
                ttl: required(self.ttl, "ttl")?,
                expires_at: required(self.expires_at, "expires_at")?,
            },
            REVOKE => Record::Revoke { id: required(self.lease, "lease")? },
            COMPACT => Record::Compact { to: required(self.compact_revision, "compact_revision")? },
            kind => return Err(Damage(format!("row {seq} of the log has the unknown kind {kind}"))),
        };
        Ok(Entry { seq, revision, record })
    }
}
