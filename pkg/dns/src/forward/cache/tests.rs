use hickory_proto::rr::{Name, RecordType, rdata::SOA};

use super::*;
use crate::testing::{query, upstream::reply};

fn store(cache: &mut Cache, message: Message, now: Instant) -> Question {
    let name = message.queries[0].name.clone();
    let question = Question { name, kind: RecordType::A, dnssec_ok: false, checking_disabled: false };
    cache.insert(&question, message.to_vec().unwrap(), message, now);
    question
}

/// The TTL served in each second after the reply was stored, until it is gone.
fn ttls(message: Message) -> Vec<u32> {
    let (mut cache, start) = (Cache::default(), Instant::now());
    let question = store(&mut cache, message, start);
    let answers = (0..100).map_while(|second| cache.get(&question, start + Duration::from_secs(second)));
    let ttls = answers.map(|answer| answer.records.iter().chain(&answer.authorities).next().unwrap().ttl).collect();
    assert_eq!((cache.bytes, cache.entries.len()), (0, 0));
    ttls
}

#[test]
fn an_answer_ages_and_expires() {
    let lasting = |ttl| {
        let mut message = reply(&query("example.test A"), &["192.0.2.1"]);
        message.answers[0].ttl = ttl;
        message
    };
    assert_eq!(ttls(lasting(3)), [3, 2, 1]);
    assert_eq!(ttls(lasting(86400)), (1..=30).rev().collect::<Vec<_>>());
    assert!(ttls(lasting(0)).is_empty());
}

#[test]
fn a_denial_lasts_as_long_as_its_soa_says() {
    for code in [ResponseCode::NXDomain, ResponseCode::NoError] {
        let mut denial = reply(&query("example.test A"), &[]);
        denial.metadata.response_code = code;
        assert!(ttls(denial.clone()).is_empty());

        let soa = SOA::new(Name::root(), Name::root(), 1, 1, 1, 1, 2);
        denial.authorities.push(Record::from_rdata(Name::root(), 600, RData::SOA(soa)));
        assert_eq!(ttls(denial), [2, 1]);
    }
}

#[test]
fn a_full_cache_drops_what_was_used_longest_ago() {
    let (mut cache, now) = (Cache::default(), Instant::now());
    let message = |index: usize| reply(&query(&format!("{index}.example.test A")), &["192.0.2.1"]);
    let (popular, forgotten) = (store(&mut cache, message(0), now), store(&mut cache, message(1), now));
    for index in 2..MAX_BYTES / ENTRY_OVERHEAD + 2 {
        store(&mut cache, message(index), now);
        assert!(cache.get(&popular, now).is_some());
    }
    assert!(cache.get(&forgotten, now).is_none());
    assert_eq!(cache.bytes, cache.entries.iter().map(|(question, entry)| cost(question, entry)).sum::<usize>());
    assert!(cache.bytes <= MAX_BYTES);
}
