//! Certificates made with `openssl`, as an administrator makes them.

use crate::{Machine, quote};

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

/// The files `STEM.crt` and `STEM.key` on a machine.
#[derive(Clone, Debug)]
pub struct KeyPair {
    stem: String,
}

impl KeyPair {
    pub fn at(stem: &str) -> Self {
        Self { stem: stem.to_owned() }
    }

    pub fn new_authority(machine: &dyn Machine, stem: &str) -> Self {
        let name = stem.rsplit('/').next().unwrap_or(stem);
        machine.run(&format!(
            "mkdir -p \"$(dirname {stem})\"
             openssl req -x509 {NEW_KEY} -days 3650 -subj /CN=test-{name} -keyout {stem}.key -out {stem}.crt"
        ));
        Self::at(stem)
    }

    /// `subject` is as in `/O=group/CN=user`.
    pub fn issue_client(&self, machine: &dyn Machine, stem: &str, subject: &str) -> Self {
        self.issue(machine, stem, subject, "extendedKeyUsage=clientAuth")
    }

    pub fn issue_server(&self, machine: &dyn Machine, stem: &str, address: &str) -> Self {
        self.issue(machine, stem, "/CN=server", &format!("extendedKeyUsage=serverAuth\nsubjectAltName=IP:{address}"))
    }

    pub fn issue_for_name(&self, machine: &dyn Machine, stem: &str, name: &str) -> Self {
        self.issue(machine, stem, "/CN=server", &format!("extendedKeyUsage=serverAuth\nsubjectAltName=DNS:{name}"))
    }

    fn issue(&self, machine: &dyn Machine, stem: &str, subject: &str, extensions: &str) -> Self {
        let (cert, key, subject, extensions) = (self.cert(), self.key(), quote(subject), quote(extensions));
        machine.run(&format!(
            "openssl req -new {NEW_KEY} -subj {subject} -keyout {stem}.key |
             openssl x509 -req -days 2 -CA {cert} -CAkey {key} -set_serial $RANDOM -extfile <(echo {extensions}) -out {stem}.crt"
        ));
        Self::at(stem)
    }

    pub fn cert(&self) -> String {
        format!("{}.crt", self.stem)
    }

    pub fn key(&self) -> String {
        format!("{}.key", self.stem)
    }
}
