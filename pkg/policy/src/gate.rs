//! The CNI plugin. It sends an [`Arrival`] to the node's enforcer as JSON, and gets a [`Verdict`].

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::time::Duration;

use coracle_api::{items, text};
use coracle_workflow::Cause;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The program is the plugin when it is called by this name.
pub const PLUGIN: &str = "coracle-policy";
/// How long a pod may be held. The kubelet then tries again.
pub const PATIENCE: Duration = Duration::from_secs(30);
pub const MAX_BYTES: u64 = 1 << 20;
/// CNI's "try again later".
const TRANSIENT: u8 = 11;

#[derive(Serialize, Deserialize)]
pub struct Arrival {
    pub namespace: String,
    pub uid: String,
    pub addresses: Vec<IpAddr>,
}

pub type Verdict = Result<(), String>;

fn ask(settings: &Value) -> Result<(), Cause> {
    let arguments = std::env::var("CNI_ARGS")?;
    let argument =
        |name| arguments.split(';').find_map(|pair| pair.strip_prefix(name)).ok_or("the runtime names no pod");
    let addresses =
        items(&settings["prevResult"]["ips"]).map(|ip| text(&ip["address"]).parse().map(|it: IpNet| it.addr()));
    let arrival = Arrival {
        namespace: argument("K8S_POD_NAMESPACE=")?.to_owned(),
        uid: argument("K8S_POD_UID=")?.to_owned(),
        addresses: addresses.collect::<Result<_, _>>()?,
    };
    let mut line = UnixStream::connect(text(&settings["socket"]))?;
    line.set_read_timeout(Some(2 * PATIENCE))?;
    line.write_all(&serde_json::to_vec(&arrival)?)?;
    line.shutdown(Shutdown::Write)?;
    Ok(serde_json::from_reader::<_, Verdict>(line.take(MAX_BYTES))??)
}

/// The plugin's main. Only ADD has work to do: what is known of an address stays until the next pod gets it.
pub fn run_plugin() -> ExitCode {
    let settings: Value = serde_json::from_reader(std::io::stdin().lock().take(MAX_BYTES)).unwrap_or_default();
    let outcome = match std::env::var("CNI_COMMAND").as_deref() {
        Ok("ADD") => ask(&settings).map(|()| settings["prevResult"].clone()),
        Ok("VERSION") => Ok(json!({ "cniVersion": "1.0.0", "supportedVersions": ["1.0.0"] })),
        _ => return ExitCode::SUCCESS,
    };
    let code = if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    let refusal = |error| json!({ "cniVersion": "1.0.0", "code": TRANSIENT, "msg": format!("cannot apply NetworkPolicy: {error}") });
    writeln!(std::io::stdout(), "{}", outcome.unwrap_or_else(refusal)).map_or(ExitCode::FAILURE, |()| code)
}
