//! What a workstation and a host say to each other. A workstation talks to the release that a host has installed, so
//! this can only grow.
//!
//! In format 1 the host sends a [`Hello`], and then answers each [`Request`] with a `Result`, all as lines of JSON. An
//! empty line shows that the workstation is still there.

use std::collections::BTreeMap;
use std::time::Duration;

use coracle_bundle::Release;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use crate::marks::Marks;
use crate::model::{Member, Stack};
use crate::ssh::Contact;

pub const FORMAT: u32 = 1;
pub const HEARTBEAT: Duration = Duration::from_secs(5);
const MAX_LINE_BYTES: u64 = 64 << 20;

/// Names of files in `/etc/coracle/up`. Those under [`ADDONS`] are in a folder of the server's manifests.
pub const CONFIG: &str = "config.yaml";
/// Settings that a running node has no use for.
pub const STEADY: &str = "config.yaml.d/50-steady.yaml";
/// The token, and whom to show it to. It goes once the host has joined.
pub const JOINING: &str = "config.yaml.d/90-joining.yaml";
pub const ADDONS: &str = "addons/";

/// Each file's new text, or `None` to remove it.
pub type Changes = BTreeMap<String, Option<String>>;

/// `None` at the end.
pub async fn read_line(from: &mut (impl AsyncBufRead + Unpin)) -> std::io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    from.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await?;
    Ok(line.pop_if(|last| *last == b'\n').map(|_| line))
}

pub fn render_line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("it has only text and numbers");
    line.push(b'\n');
    line
}

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub coracle_format: u32,
}

/// Format 1 of `/etc/coracle/up/record.json`. It is written before anything else.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    /// Random, and chosen when the cluster is started.
    pub cluster: String,
    pub cluster_name: String,
    pub node: String,
    pub stack: Stack,
    /// The digest of the settings that it was last started with.
    pub started_with: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    pub record: Option<Record>,
    /// It has a service or a node's data, whoever set that up.
    pub is_occupied: bool,
    /// The one that runs, or else that of its binary.
    pub release: Release,
    /// That of its binary.
    pub digest: String,
    /// The digest of each of the files.
    pub files: BTreeMap<String, String>,
    pub is_running: bool,
    pub is_ready: bool,
    pub is_upgrading: bool,
    /// Nothing would start it after a reboot.
    pub lacks_init: bool,
    /// The error with which it last ended.
    pub last_words: Option<String>,
    pub is_seeded: bool,
    /// The name of its etcd member, if that has ever had a vote.
    pub member: Option<String>,
    /// The same, if it has any data.
    pub member_with_data: Option<String>,
    pub is_in_sync: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Condition {
    Ready,
    /// It would be ready if it had a CNI plugin.
    LacksNetwork,
    NotReady,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NodeReport {
    pub condition: Condition,
    pub marks: Marks,
    pub holds_member: bool,
    pub is_cordoned_by_us: bool,
    pub is_drained: bool,
}

/// Format 1 of each value of the ConfigMap `coracle-up` in `kube-system`, which no node may write.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub format: u32,
    pub contact: Contact,
    /// Those that the file last gave it.
    pub marks: Marks,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum AddonState {
    /// With the digest of the file, unless that is deployed only once.
    Deployed(Option<String>),
    Pending(String),
}

/// What the API says, by name.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct View {
    pub nodes: BTreeMap<String, NodeReport>,
    pub roster: BTreeMap<String, Entry>,
    pub addons: BTreeMap<String, AddonState>,
}

/// By the members' own names.
pub type Members = Vec<(String, Member)>;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Drain {
    pub evicts_unowned: bool,
    pub deletes_local_data: bool,
    /// Negative for each pod's own.
    pub grace_seconds: i32,
    pub seconds: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Setup {
    /// Its `started_with` is what it is to be.
    pub record: Record,
    pub changes: Changes,
    /// The member whose data is to go. The workstation has seen that it was removed.
    pub discard: Option<String>,
    /// Restart it even if it runs with these settings.
    pub is_forced: bool,
}

/// Each is answered with nothing, unless it says otherwise.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Lasts as long as the connection. Gives the holder if there is another.
    Lock {
        holder: String,
    },
    /// Gives a [`Report`].
    Inspect,
    /// Gives the warnings.
    Preflight {
        is_server: bool,
        settings: String,
        ip: Option<std::net::IpAddr>,
    },
    Configure(Setup),
    Resume,
    Halt,
    Write(Changes),
    /// The binary follows the line.
    Upgrade {
        bytes: u64,
        digest: String,
        release: Release,
        seconds: u64,
    },
    /// Gives the paths that were kept.
    Wipe {
        purge: bool,
    },
    /// The rest are for servers. These four give [`Members`], a [`View`], and text.
    Members,
    View,
    Token {
        is_for_server: bool,
    },
    Kubeconfig,
    Dismiss {
        node: String,
    },
    Enrol {
        node: String,
        entry: Entry,
    },
    Drain {
        node: String,
        how: Drain,
    },
    Uncordon {
        node: String,
    },
    Mark {
        node: String,
        before: Marks,
        entry: Entry,
        is_server: bool,
    },
    Forget {
        node: String,
    },
}
