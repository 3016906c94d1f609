//! Slows down whoever keeps failing.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use tokio::time::Instant;

/// Each failure is forgiven after this long, and so many may be outstanding.
const FORGIVEN_AFTER: Duration = Duration::from_secs(10);
const OUTSTANDING: u32 = 10;
/// While this many callers have failures outstanding, all further ones count as a single caller.
const MAX_CALLERS: usize = 4096;

/// For each caller, when the last of its failures is forgiven.
#[derive(Default)]
pub struct Limiter(HashMap<IpAddr, Instant>);

impl Limiter {
    fn caller(&self, address: IpAddr) -> IpAddr {
        // One machine can have a whole /64.
        let caller = match address {
            IpAddr::V4(_) => address,
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        };
        if self.0.len() < MAX_CALLERS || self.0.contains_key(&caller) {
            caller
        } else {
            Ipv6Addr::from_bits(u128::MAX).into()
        }
    }

    pub fn allows(&mut self, address: IpAddr, now: Instant) -> bool {
        self.0.retain(|_, clear_at| *clear_at > now);
        self.0.get(&self.caller(address)).is_none_or(|clear_at| *clear_at <= now + FORGIVEN_AFTER * (OUTSTANDING - 1))
    }

    pub fn charge(&mut self, address: IpAddr, now: Instant) {
        let clear_at = self.0.entry(self.caller(address)).or_insert(now);
        *clear_at = now.max(*clear_at) + FORGIVEN_AFTER;
    }

    pub fn refund(&mut self, address: IpAddr) {
        self.0.entry(self.caller(address)).and_modify(|clear_at| *clear_at -= FORGIVEN_AFTER);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_try_counts_unless_it_is_refunded() {
        let (mut limiter, now, caller) = (Limiter::default(), Instant::now(), "192.0.2.1".parse().unwrap());
        (0..OUTSTANDING).for_each(|_| limiter.charge(caller, now));
        assert!(!limiter.allows(caller, now));
        limiter.refund(caller);
        assert!(limiter.allows(caller, now));
    }

    #[test]
    fn a_network_gets_a_burst_and_then_one_try_at_a_time() {
        let (mut limiter, now, at) = (Limiter::default(), Instant::now(), |text: &str| text.parse().unwrap());
        for host in 0..OUTSTANDING {
            assert!(limiter.allows(at("fd00::1"), now));
            limiter.charge(at(&format!("fd00::{host}")), now);
        }
        assert!(!limiter.allows(at("fd00::1"), now) && limiter.allows(at("fd00:1::1"), now));
        assert!(limiter.allows(at("fd00::1"), now + FORGIVEN_AFTER));
    }
}
