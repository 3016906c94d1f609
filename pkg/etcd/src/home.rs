//! The folder of a server's own etcd. Format 1 of its `member.json` is [`Record`].

use std::path::{Path, PathBuf};

use coracle_host::files::{self, Access};
use serde::{Deserialize, Serialize};

use crate::Error;

const FORMAT: u32 = 1;
const SUFFIX_BYTES: usize = 4;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub(crate) format: u32,
    /// The node's name, and a suffix that tells this member from earlier ones on that node.
    pub name: String,
    /// Set last of all, once the member votes and auth is on.
    pub is_member: bool,
    /// The client URLs of the other members, as last seen.
    pub peers: Vec<String>,
}

impl Record {
    pub fn new(node: &str) -> Result<Self, Error> {
        let name = format!("{node}-{}", coracle_pki::random_hex::<SUFFIX_BYTES>()?);
        Ok(Self { format: FORMAT, name, is_member: false, peers: Vec::new() })
    }

    pub fn node(&self) -> &str {
        node_of(&self.name)
    }
}

/// The node that a member's name belongs to.
pub(crate) fn node_of(member: &str) -> &str {
    member.rsplit_once('-').map_or(member, |(node, _)| node)
}

#[derive(Clone, Debug)]
pub struct Home(pub PathBuf);

impl Home {
    pub(crate) fn data(&self) -> PathBuf {
        self.0.join("data")
    }

    pub fn has_data(&self) -> bool {
        self.data().join("member/wal").exists()
    }

    pub fn is_in_use(&self) -> bool {
        self.record_file().exists()
    }

    /// For a copy of what must be known before etcd can start.
    pub fn companion(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.join(name)
    }

    fn record_file(&self) -> PathBuf {
        self.0.join("member.json")
    }

    pub fn load_record(&self) -> Result<Option<Record>, Error> {
        let parse =
            |json: Vec<u8>| serde_json::from_slice::<Record>(&json).ok().filter(|record| record.format == FORMAT);
        files::load(&self.record_file())?
            .map(|json| parse(json).ok_or(Error::Unreadable(self.record_file())))
            .transpose()
    }

    pub fn save_record(&self, record: &Record) -> Result<(), Error> {
        files::ensure_dir(&self.0, 0o700)?;
        Ok(files::ensure_file(
            &self.record_file(),
            &serde_json::to_vec(record).expect("it is valid JSON"),
            Access::PRIVATE,
        )?)
    }
}
