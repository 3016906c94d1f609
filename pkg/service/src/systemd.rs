//! systemd's units.

use crate::{Installed, LAST_WORDS_VARIABLE};

pub(crate) const NOTICE: &str = "Written by Coracle's installer, which a later run writes again.";

/// One argument. In the program's own path systemd takes `$` as it is.
fn quote(word: &str, is_program: bool) -> String {
    let escape = |c: char| match c {
        '\\' | '"' => format!("\\{c}"),
        '%' => "%%".to_owned(),
        '$' if !is_program => "$$".to_owned(),
        _ if c.is_ascii_control() => format!("\\x{:02x}", u32::from(c)),
        _ => c.to_string(),
    };
    format!("\"{}\"", word.chars().map(escape).collect::<String>())
}

pub fn render_service(service: &Installed, kind: &str) -> String {
    let (name, role, variables) = (&service.name, service.role.name(), service.environment_file());
    let (program, variables) = (quote(&service.program.to_string_lossy(), true), variables.display());
    let last_words = service.last_words_file().display().to_string();
    let flags: String = service.flags.iter().map(|flag| format!(" \\\n    {}", quote(flag, false))).collect();
    format!(
        "\
# {NOTICE} Put changes in a drop-in.
[Unit]
Description=Coracle {role}
Wants=network-online.target {name}-pods.service
After=network-online.target {name}-pods.service
StartLimitIntervalSec=0

[Service]
Type={kind}
Environment={LAST_WORDS_VARIABLE}={last_words}
EnvironmentFile=-/etc/default/{name}
EnvironmentFile=-/etc/sysconfig/{name}
EnvironmentFile=-{variables}
ExecStart={program} {role}{flags}
# Pods outlive the service.
KillMode=process
Delegate=yes
OOMPolicy=continue
Restart=always
RestartSec=5
# It may be waiting for other servers.
TimeoutStartSec=0
LimitNOFILE=1048576
LimitNPROC=infinity
TasksMax=infinity

[Install]
WantedBy=multi-user.target
"
    )
}

/// It is a unit of its own, so that it acts even if the service was stopped before. It stops after the service, and
/// before the network and remote file systems that pods may need.
pub fn render_pods(service: &Installed) -> String {
    let program = quote(&service.program.to_string_lossy(), true);
    format!(
        "\
# {NOTICE}
[Unit]
Description=Coracle's pods, which stop when the machine does
After=network-online.target network.target remote-fs.target dbus.service

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStop={program} killall --at-shutdown
TimeoutStopSec=75

[Install]
WantedBy=multi-user.target
"
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn nothing_in_an_argument_is_expanded_or_ends_the_line() {
        assert_eq!(super::quote("a \"b\" $c %d \\\nExecStop=e", false), r#""a \"b\" $$c %%d \\\x0aExecStop=e""#);
    }
}
