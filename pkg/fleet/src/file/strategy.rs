//! `upgrade_strategy`.

use super::reader::Section;
use crate::protocol::Drain;

pub struct Strategy {
    /// How many workers may be away at once. It is at least one.
    pub batch: usize,
    /// Whether a node is drained for an upgrade or a restart too.
    pub drains: bool,
    pub drain: Drain,
}

impl Strategy {
    pub(super) fn read(mut section: Section<'_>, workers: usize) -> Self {
        let share = |text: &str| {
            let (number, is_share) = text.strip_suffix('%').map_or((text, false), |number| (number, true));
            let number = number.parse::<u16>().ok().filter(|&number| number > 0 && (!is_share || number <= 100));
            let count = number.map(usize::from).map(|number| if is_share { workers * number / 100 } else { number });
            count.ok_or("write a count or a share, such as 2 or 10%")
        };
        let batch = section.parse("max_unavailable_worker", share).unwrap_or(workers / 10).max(1);
        if let Some(item) = section.take("max_unavailable_controlplane").filter(|item| item.text() != Some("1")) {
            item.ignore("servers go one at a time");
        }
        let mut input = section.section("node_drain_input");
        let seconds = |text: &str| text.parse::<i32>().map_err(|_| "write a number of seconds");
        input.switch("ignore_daemonsets");
        let drain = Drain {
            evicts_unowned: input.switch("force").unwrap_or(false),
            deletes_local_data: input.switch("delete_local_data").unwrap_or(false),
            grace_seconds: input.parse("grace_period", seconds).filter(|&seconds| seconds > 0).unwrap_or(-1),
            seconds: input
                .parse("timeout", seconds)
                .and_then(|seconds| seconds.try_into().ok())
                .filter(|&seconds| seconds > 0)
                .unwrap_or(120),
        };
        Self { batch, drains: section.switch("drain").unwrap_or(false), drain }
    }
}
