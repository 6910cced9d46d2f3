// SPDX-License-Identifier: MIT OR Apache-2.0

//! The driver's own lockless source, run by loom under every order that its barriers allow.

#[rustfmt::skip] // The kernel has its own style.
#[path = "../../../../rust/channel/cookie_cache.rs"]
mod cookie_cache;
#[rustfmt::skip]
#[path = "../../../../rust/channel/ring.rs"]
mod ring;
mod sys;

use loom::thread;
use oxprof_abi::{self as abi, Cookie};

/// Commits `entries` to a ring of four words while another thread drains it.
fn ring_delivers_what_it_accepted(entries: &'static [&'static [u64]]) {
    loom::model(move || {
        let (mut producer, mut consumer) = ring::new(4, 0).unwrap();
        let writer = thread::spawn(move || {
            let mut put = |words: &&[u64]| {
                let entry = producer.reserve(words.len())?;
                // Scribbling past the entry must harm nothing.
                entry.words.fill(99);
                entry.words[..words.len()].copy_from_slice(words);
                Some(entry.commit(words.len()))
            };
            entries
                .iter()
                .copied()
                .filter(|words| put(words).is_some())
                .collect::<Vec<_>>()
        });
        let mut runs = Vec::new();
        for _ in 0..2 {
            consumer.drain(|run| runs.push(run.to_vec()));
        }
        let accepted = writer.join().unwrap();
        consumer.drain(|run| runs.push(run.to_vec()));

        assert_eq!(runs.concat(), accepted.concat());
        let is_start = |word: &u64| entries.iter().any(|entry| entry[0] == *word);
        assert!(
            runs.iter().filter_map(|run| run.first()).all(is_start),
            "torn: {runs:?}"
        );
    });
}

#[test]
fn a_ring_reuses_words_only_after_they_were_read() {
    ring_delivers_what_it_accepted(&[&[1, 2], &[3, 4], &[5, 6], &[7]]);
}

#[test]
fn a_ring_skips_its_gaps_lap_after_lap() {
    ring_delivers_what_it_accepted(&[&[1, 2, 3], &[4, 5], &[6], &[7, 8]]);
}

#[test]
fn a_cookie_is_never_found_under_another_files_key() {
    loom::model(|| {
        let mut cache_writer = cookie_cache::CacheWriter::<2>::new(4).unwrap();
        for cookie in 1..=4 {
            cache_writer.insert(&[cookie.into(); 2], Cookie(cookie));
        }
        let cache = cache_writer.cache().clone();
        // This takes the slot of cookie 1.
        let writer = thread::spawn(move || cache_writer.insert(&[5, 5], Cookie(5)));
        assert!(matches!(cache.get(&[1, 1]), None | Some(Cookie(1))));
        assert_eq!(cache.get(&[5, 1]), None);
        writer.join().unwrap();
        assert_eq!(cache.get(&[5, 5]), Some(Cookie(5)));
    });
}

#[test]
fn forgetting_a_cookie_spares_the_one_that_takes_its_slot() {
    loom::model(|| {
        let mut cache_writer = cookie_cache::CacheWriter::<2>::new(4).unwrap();
        for cookie in 1..=4 {
            cache_writer.insert(&[cookie.into(); 2], Cookie(cookie));
        }
        let cache = cache_writer.cache().clone();
        let writer = thread::spawn(move || cache_writer.insert(&[5, 5], Cookie(5)));
        cache.forget(&[1, 1], Cookie(1));
        assert_eq!(cache.get(&[1, 1]), None);
        writer.join().unwrap();
        assert_eq!(cache.get(&[5, 5]), Some(Cookie(5)));
    });
}

#[test]
fn forgetting_many_cookies_spares_the_one_that_takes_a_slot() {
    loom::model(|| {
        let mut cache_writer = cookie_cache::CacheWriter::<2>::new(4).unwrap();
        for cookie in 1..=4 {
            cache_writer.insert(&[cookie.into(); 2], Cookie(cookie));
        }
        let cache = cache_writer.cache().clone();
        let writer = thread::spawn(move || cache_writer.insert(&[5, 5], Cookie(5)));
        cache.forget_if(|cookie| cookie.0 == 1);
        writer.join().unwrap();
        assert_eq!(cache.get(&[1, 1]), None);
        assert_eq!(cache.get(&[5, 5]), Some(Cookie(5)));
    });
}
