// SPDX-License-Identifier: MIT OR Apache-2.0

//! No loss is silent: a sample that is dropped at any stage is reported as one loss.

use super::words::{Stream, at};
use super::{FakeFiles, Recorder, read, records};
use crate::pipeline::queue::Reason;
use anyhow::Result;
use oxprof_abi::{Head, attachment};
use oxprof_profile::{Profile, Sample, Sink};
use oxprof_recording::Writer;
use oxprof_stream::{Buffer, Malformed, Record, Records};
use std::sync::Arc;
use std::time::Duration;

/// Where a sample is dropped.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Nowhere,
    Bytes,
    Decoder,
    FileQueue,
    JitQueue,
    Sink,
}

/// Adds a sample in the file of cookie 16, with `attachments`.
fn attached(stream: &mut Stream, time: u64, attachments: &[u64]) {
    stream.record(6, 8 | 1 << 28, &[&[time, at(16, 0)], attachments].concat());
}

/// An attachment that makes its sample wait for its file, and that is `words` long.
fn link(words: usize) -> Vec<u64> {
    let mut link = vec![at(16, 8); words];
    link[0] = Head::new(attachment::LINK, words, 0).0;
    link
}

/// Of nine samples taken, the driver loses two. Three are plain, two wait for a file, and two wait
/// for a JIT.
fn stream(stage: Stage) -> Stream {
    let mut stream = Stream::new();
    stream.task(u32::MAX.into(), 2000, 0, "a");
    stream.cookie(16, 0, [1, 2, 3], "/app");
    for time in u64::from(stage == Stage::Bytes)..3 {
        stream.sample(2000 + time, &[], &[at(16, 0)]);
    }
    for time in [3000, 4000] {
        attached(&mut stream, time, &link(2));
        stream.sample(time, &[], &[0x7000]);
    }
    stream.record(13, 0, &[5000, 2]).end(6000, 9);
    stream
}

/// Passes on records, but for the one that comes after `before` others.
struct SkipRecord {
    records: Buffer,
    before: usize,
}

impl Records for SkipRecord {
    fn next_record(&mut self) -> Result<Option<Record<'_>>, Malformed> {
        if self.before == 0 {
            let skipped = self.records.next_record()?;
            assert!(matches!(skipped, Some(Record::Sample(_))));
        }
        self.before = self.before.wrapping_sub(1);
        self.records.next_record()
    }
}

/// Passes on samples, but for the first if `skip` is set.
fn skip_sample(sink: &mut dyn Sink, mut skip: bool) -> impl Sink {
    move |profile: &Profile, sample: &Sample<'_>| -> Result<()> {
        if std::mem::take(&mut skip) {
            return Ok(());
        }
        sink.sample(profile, sample)
    }
}

/// Records the stream. Returns what the recorder reports, and what a reader of its file reports.
fn record(stage: Stage, window: Option<Duration>) -> [Profile; 2] {
    let files = Arc::new(FakeFiles::default());
    let mut recorder = Recorder::new(files.clone(), window, false);
    let pipeline = &mut recorder.pipeline;
    let mut sink = skip_sample(&mut recorder.store, stage == Stage::Sink);
    let closed = files.gate.lock();
    let mut records = records(&stream(stage));
    if stage == Stage::Decoder {
        let mut records = SkipRecord { records, before: 7 };
        pipeline.feed(&mut records, &mut sink).unwrap();
    } else {
        pipeline.feed(&mut records, &mut sink).unwrap();
    }
    let jit = Reason::Jit(pipeline.queue.programs().next().unwrap());
    let file = Reason::File(oxprof_profile::Cookie(16));
    for (reason, its_stage) in [(file, Stage::FileQueue), (jit, Stage::JitQueue)] {
        assert_eq!(pipeline.queue.waiting_for(reason).count(), 2);
        pipeline.queue.pop_if(reason, |_| stage == its_stage);
    }
    drop(closed);
    let profile = recorder.pipeline.finish(&mut sink).unwrap();
    drop(sink);
    let (profile, _) = recorder.store.finish(profile).unwrap();
    [profile, read(&recorder.path).0]
}

/// Checks that `profile` tells of the driver's two losses, and of `dropped` more.
#[track_caller]
fn assert_dropped(profile: &Profile, dropped: u64, case: &str) {
    let counts = &profile.counts;
    assert_eq!(
        (
            counts.taken(),
            counts.recorded,
            counts.lost(),
            counts.unaccounted
        ),
        (9, 7 - dropped, 2 + dropped, dropped),
        "{case}"
    );
    let warnings = profile.warnings.iter();
    let told = warnings.filter(|it| it.contains("took 9 samples") && it.contains("accounts for 8"));
    assert_eq!(
        told.count() as u64,
        dropped,
        "{case}: {:?}",
        profile.warnings
    );
}

#[test]
fn a_sample_dropped_at_any_stage_of_the_recorder_is_one_loss() {
    use Stage::*;
    for stage in [Nowhere, Bytes, Decoder, FileQueue, JitQueue, Sink] {
        for window in [None, Some(Duration::from_secs(10))] {
            for profile in record(stage, window) {
                let case = format!("{stage:?}, {window:?}");
                assert_dropped(&profile, (stage != Nowhere).into(), &case);
            }
        }
    }
}

#[test]
fn a_sample_that_the_writer_drops_is_one_loss_to_the_reader() {
    let recorder = Recorder::new(Arc::default(), None, false);
    let (mut pipeline, mut writer) = (recorder.pipeline, Writer::create(&recorder.path).unwrap());
    let mut sink = skip_sample(&mut writer, true);
    (pipeline.feed(&mut records(&stream(Stage::Nowhere)), &mut sink)).unwrap();
    let profile = pipeline.finish(&mut sink).unwrap();
    drop(sink);
    assert_dropped(&profile, 0, "the pipeline");
    writer.finish(&profile).unwrap();
    assert_dropped(&read(&recorder.path).0, 1, "the reader");
}

#[test]
fn a_sample_that_the_reader_skips_is_one_loss() {
    let mut recorder = Recorder::new(Arc::default(), None, false);
    let mut stream = Stream::new();
    recorder.pump(stream.task(1, 2000, 0, "a").sample(2000, &[1], &[]));
    recorder.store.flush(&mut recorder.pipeline).unwrap();
    recorder.store.begin(recorder.pipeline.profile()).unwrap();
    // The second flush, which `begin` makes, has no samples. The chunk before it has the one.
    let flushed = std::fs::read(&recorder.path).unwrap();
    let at = (0..flushed.len()).rfind(|&at| flushed[at..].starts_with(b"OXCK"));

    recorder.pump(stream.sample(3000, &[1], &[]).end(4000, 2));
    let profile = recorder.pipeline.finish(&mut recorder.store).unwrap();
    recorder.store.finish(profile).unwrap();
    let mut bytes = std::fs::read(&recorder.path).unwrap();
    bytes[at.unwrap() - 1] ^= 1;
    std::fs::write(&recorder.path, bytes).unwrap();
    let counts = read(&recorder.path).0.counts;
    // The cause is known to be the damage, so the sample is not counted again as unaccounted.
    assert_eq!(
        (
            counts.taken(),
            counts.recorded,
            counts.lost(),
            counts.unaccounted
        ),
        (2, 1, 1, 0)
    );
}

#[test]
fn a_sample_that_is_recorded_twice_is_told() {
    let mut recorder = Recorder::new(Arc::default(), None, false);
    let mut twice = |profile: &Profile, sample: &Sample<'_>| {
        (0..2).try_for_each(|_| recorder.store.sample(profile, sample))
    };
    let mut stream = Stream::new();
    stream
        .task(1, 2000, 0, "a")
        .sample(2000, &[1], &[])
        .end(3000, 1);
    (recorder.pipeline.feed(&mut records(&stream), &mut twice)).unwrap();
    let (profile, _) = recorder.finish();
    let counts = &profile.counts;
    assert_eq!((counts.taken(), counts.recorded, counts.lost()), (1, 2, 0));
    assert!(matches!(&profile.warnings[..], [only] if only.contains("accounts for 2")));
}

#[test]
fn a_full_queue_records_its_oldest_samples_early_and_loses_none() {
    const SAMPLES: u64 = 300;
    let files = Arc::new(FakeFiles::default());
    let mut recorder = Recorder::new(files.clone(), None, false);
    let closed = files.gate.lock();
    let mut stream = Stream::new();
    stream
        .task(1, 2000, 0, "a")
        .cookie(16, 0, [1, 2, 3], "/app");
    recorder.pump(&mut stream);
    // Together these take 144 MB, which is over the limit.
    let attachments = link(60_000);
    for time in 0..SAMPLES {
        attached(&mut stream, time, &attachments);
        recorder.pump(&mut stream);
        assert!(!recorder.pipeline.queue.is_over_limit());
    }
    assert!(recorder.pipeline.profile().counts.recorded > 0);
    drop(closed);
    recorder.pump(stream.end(4000, SAMPLES));
    let counts = recorder.finish().0.counts;
    assert_eq!((counts.recorded, counts.lost()), (SAMPLES, 0));
}

#[test]
fn a_sample_whose_file_has_been_read_does_not_wait_and_keeps_its_architecture_record() {
    let mut recorder = Recorder::new(Arc::default(), None, false);
    let mut stream = Stream::new();
    recorder.pump(
        stream
            .task(1, 2000, 0, "a")
            .cookie(16, 0, [1, 2, 3], "/app"),
    );
    let pipeline = &mut recorder.pipeline;
    pipeline.files.wait(&mut pipeline.decoder);
    let mut stream = Stream::new_part();
    let arch = vec![Head::new(attachment::ARCH, 2, 14).0, 99];
    attached(&mut stream, 3000, &[arch, link(2)].concat());
    let mut seen = Vec::new();
    let mut sink = |_: &Profile, sample: &Sample<'_>| {
        seen.push(sample.record.map(|it| (it.kind, it.words.to_vec())));
        Ok(())
    };
    pipeline.feed(&mut records(&stream), &mut sink).unwrap();
    assert_eq!(seen, [Some((14, vec![99]))]);
}
