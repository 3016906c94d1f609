//! OpenRC's script.

use std::path::PathBuf;

use crate::systemd::NOTICE;
use crate::{Installed, LAST_WORDS_VARIABLE};

/// One word for a shell.
pub fn quote(word: &str) -> String {
    let is_plain = !word.is_empty() && word.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_./=:,".contains(&c));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// OpenRC bounds no log, and Coracle bounds its own.
pub fn log_file(service: &Installed) -> PathBuf {
    let given = service.flags.iter().find_map(|flag| flag.strip_prefix("--log="));
    given.map_or_else(|| format!("/var/log/{}.log", service.name).into(), PathBuf::from)
}

pub fn render(service: &Installed) -> String {
    let (role, variables) = (service.role.name(), quote(&service.environment_file().to_string_lossy()));
    let (program, log) = (quote(&service.program.to_string_lossy()), format!("--log={}", log_file(service).display()));
    let flags = Vec::from_iter(service.flags.iter().filter(|flag| **flag != log).chain([&log]));
    let last_words = service.last_words_file().display().to_string();
    let words: String = (1..).zip(&flags).map(|(n, flag)| format!("word{n}={}\n", quote(flag))).collect();
    let references: String = (1..=flags.len()).map(|n| format!(" \"$word{n}\"")).collect();
    format!(
        "\
#!/sbin/openrc-run
# {NOTICE} Put changes in /etc/conf.d.
description='Coracle {role}'
supervisor=supervise-daemon
respawn_delay=5
respawn_max=0
retry=90
# Pods outlive the service.
rc_cgroup_cleanup=no

# OpenRC splits and evaluates the command, so it holds only the names of its words.
program={program}
{words}command='\"$program\"'
command_args='{role}{references}'

set -a
{LAST_WORDS_VARIABLE}={last_words}
[ ! -r {variables} ] || . {variables}
set +a

depend() {{
	want cgroups
	after net firewall netmount
}}

stop_post() {{
	\"$program\" killall --at-shutdown
}}
"
    )
}
