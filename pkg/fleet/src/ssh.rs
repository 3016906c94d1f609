//! Runs our own scripts on a host, through the system's OpenSSH.
//!
//! What the file gives is checked here, and is then only ever one word of ssh's arguments, or a variable.

use std::fs::File;
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tokio::process::Command;

/// They take precedence over the user's configuration. Those that forward or run anything would disturb the pipe.
#[rustfmt::skip]
const OPTIONS: [&str; 10] = [
    "BatchMode=yes", "StrictHostKeyChecking=yes", "NoHostAuthenticationForLocalhost=no", "ConnectTimeout=20",
    "ServerAliveInterval=15", "ServerAliveCountMax=4", "ForwardAgent=no", "ForwardX11=no", "RemoteCommand=none",
    "LogLevel=ERROR",
];

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Key {
    File(PathBuf),
    #[serde(skip)]
    Text(String),
}

/// How to log in. What is `None` is left to the user's SSH configuration.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    pub address: String,
    pub port: Option<u16>,
    pub user: Option<String>,
    pub key: Option<Key>,
    pub certificate: Option<Key>,
    pub uses_agent: bool,
}

fn word(text: &str, others: &str) -> Option<String> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c));
    (is_plain && (1..=253).contains(&text.len()) && !text.starts_with('-')).then(|| text.to_owned())
}

pub fn address(text: &str) -> Result<String, &'static str> {
    let ip = text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>().ok();
    ip.map(|ip| ip.to_string()).or(word(text, "-_.")).ok_or("write a host name or an IP address, with no user or port")
}

pub fn user(text: &str) -> Result<String, &'static str> {
    word(text, "-_.@").ok_or("use letters, digits, `-`, `_`, `.` and `@`")
}

pub fn key_file(path: PathBuf) -> Result<PathBuf, String> {
    if path.to_str().is_none_or(|text| text.contains(|c: char| c.is_control() || "%$\"\\".contains(c))) {
        return Err("ssh gives a meaning to `%`, `$`, `\"` and `\\`; move the file to a path without them".into());
    }
    if path.is_absolute() && path.is_file() {
        Ok(path)
    } else {
        Err(format!("there is no file {}; correct the path", path.display()))
    }
}

impl Contact {
    /// Without any key that the file holds itself.
    pub fn public(&self) -> Self {
        let file = |key: &Option<Key>| key.clone().filter(|key| matches!(key, Key::File(_)));
        Self { key: file(&self.key), certificate: file(&self.certificate), ..self.clone() }
    }

    /// For one that was read from the cluster. A key that is not on this machine gives way to that of `usual`, and
    /// to the agent.
    pub fn checked(&self, usual: &Self) -> Option<Self> {
        let here = |key: &Option<Key>| {
            key.clone().filter(|key| matches!(key, Key::File(path) if key_file(path.clone()).is_ok()))
        };
        Some(Self {
            address: address(&self.address).ok()?,
            user: self.user.as_deref().map(user).transpose().ok()?,
            key: here(&self.key).or(usual.key.clone()).filter(|_| !self.uses_agent),
            certificate: here(&self.certificate).or(usual.certificate.clone()),
            uses_agent: here(&self.key).is_none(),
            ..self.clone()
        })
    }
}

/// The way to one host.
#[derive(Default)]
pub struct Route {
    /// `None` for this machine.
    arguments: Option<Vec<String>>,
    variables: Vec<(String, String)>,
    /// Keys that the file holds. They have no name, so nothing is left of them however we end.
    held: Vec<File>,
}

impl Route {
    pub fn to(host: &Contact, bastion: Option<&Contact>) -> io::Result<Self> {
        let mut route = Self::default();
        let mut arguments = route.login(host)?;
        if let Some(bastion) = bastion {
            // ProxyJump would pass on neither the key nor the options. The shell that runs this sees only variables.
            let target = if host.address.contains(':') { "[%h]:%p" } else { "%h:%p" };
            let words = [route.login(bastion)?, vec!["--".into(), bastion.address.clone()]].concat();
            route.variables =
                words.into_iter().enumerate().map(|(n, word)| (format!("CORACLE_BASTION_{n}"), word)).collect();
            let names = String::from_iter(route.variables.iter().map(|(name, _)| format!(" \"${name}\"")));
            arguments.push(format!("-oProxyCommand=ssh -W '{target}'{names}"));
            route.variables.push(("SHELL".into(), "/bin/sh".into()));
        }
        arguments.extend(["-T", "-oClearAllForwardings=yes", "--", &host.address].map(str::to_owned));
        Ok(Self { arguments: Some(arguments), ..route })
    }

    fn login(&mut self, contact: &Contact) -> io::Result<Vec<String>> {
        let mut words = Vec::from_iter(OPTIONS.map(|option| format!("-o{option}")));
        words.extend(contact.port.map(|port| format!("-p{port}")));
        words.extend(contact.user.iter().map(|user| format!("-l{user}")));
        if let Some(key) = &contact.key {
            words.push(format!("-i{}", self.path_of(key)?.display()));
            words.extend((!contact.uses_agent).then(|| "-oIdentitiesOnly=yes".into()));
        }
        if let Some(certificate) = &contact.certificate {
            words.push(format!("-oCertificateFile=\"{}\"", self.path_of(certificate)?.display()));
        }
        Ok(words)
    }

    fn path_of(&mut self, key: &Key) -> io::Result<PathBuf> {
        let text = match key {
            Key::File(path) => return Ok(path.clone()),
            Key::Text(text) => text,
        };
        let mut file = tempfile::tempfile_in("/dev/shm").or_else(|_| tempfile::tempfile())?;
        file.set_permissions(PermissionsExt::from_mode(0o600))?;
        writeln!(file, "{}", text.trim())?;
        let path = Path::new("/proc").join(format!("{}/fd/{}", std::process::id(), file.as_raw_fd()));
        self.held.push(file);
        Ok(path)
    }

    /// `script` is ours. It is one line without single quotes, which every login shell passes on as it is.
    pub fn command(&self, script: &str, uses_sudo: bool) -> Command {
        debug_assert!(!script.contains(['\'', '\n', '!', '\\']));
        let line = format!("{}sh -c '{script}'", if uses_sudo { "sudo -n " } else { "" });
        let mut command = Command::new(if self.arguments.is_some() { "ssh" } else { "sh" });
        command.args(self.arguments.as_deref().unwrap_or(&["-c".into()])).arg(line);
        // The user's SendEnv could pass them on.
        for (name, _) in std::env::vars_os().filter(|(name, _)| coracle_host::command::is_private_variable(name)) {
            command.env_remove(name);
        }
        command.envs(self.variables.iter().cloned()).kill_on_drop(true);
        command
    }
}

/// What ssh or sudo said, with the remedy for the usual cases.
pub fn explain(said: &str) -> String {
    let remedies = [
        ("HAS CHANGED", "its host key has changed; if you know why, remove the old one with `ssh-keygen -R`"),
        (
            "Host key verification failed",
            "check its host key, and add it to your known hosts by logging in once with ssh",
        ),
        ("Permission denied", "check `user` and `ssh_key_path`; a key with a passphrase must be in your SSH agent"),
        ("sudo:", "let this user run sudo without a password, or log in as root"),
    ];
    let lines = Vec::from_iter(said.lines().map(str::trim).filter(|line| !line.is_empty()));
    let last = lines[lines.len().saturating_sub(4)..].join(" ");
    remedies
        .iter()
        .find(|(sign, _)| said.contains(sign))
        .map_or(last.clone(), |(_, remedy)| format!("{}; {remedy}", last.trim_end_matches('.')))
}
