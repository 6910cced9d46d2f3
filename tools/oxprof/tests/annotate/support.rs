// SPDX-License-Identifier: MIT OR Apache-2.0

//! Builds a program, makes up a recording of it, and runs commands on that.

use oxprof_profile::*;
use oxprof_recording::Writer;
use oxprof_symbols::{Image, Namer};
use serde_json::Value;
use std::path::PathBuf;
use std::process::{Command, Output};

/// The program under test. Lines 4 and 9 each store a constant, by which a test can recognise that
/// line's instruction.
pub const PROGRAM: &str = "volatile int state;
static inline __attribute__((always_inline)) void inner(void)
{
\tstate = 0x111;
}
__attribute__((noipa)) void work(void)
{
\tinner();
\tstate = 0x222; /* \x1b[2J */
}
int main(void)
{
\twork();
\treturn 0;
}
";

/// A temporary directory, which is both the working directory and the home of the commands.
pub struct Work(tempfile::TempDir);

/// An instruction, according to `objdump`.
pub struct Instruction {
    pub address: u64,
    pub offset: u64,
    pub text: String,
}

impl Work {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Compiles [`PROGRAM`], with `build` appended to the command, and makes up a recording of it
    /// with 30 samples on line 4 and 10 on line 9, all called from `main`.
    pub fn with_program(build: &str) -> Self {
        let work = Self::new();
        work.write("program.c", PROGRAM);
        work.sh(&format!("gcc -O1 -g program.c -o program {build}"));
        work.record_program(Origin::Driver);
        work
    }

    pub fn record_program(&self, origin: Origin) {
        let at = |function, text| {
            let mut code = self.instructions("objdump", function).into_iter();
            code.find(|it| it.text.contains(text)).unwrap().offset
        };
        let call = at("main", "call") + 4;
        let stacks = [
            ([call, at("work", "0x111")], 30),
            ([call, at("work", "0x222")], 10),
        ];
        self.record(
            origin,
            &stacks.map(|(stack, count)| (stack.to_vec(), count)),
        );
    }

    /// Writes `oxprof.data` from stacks of offsets in `program`, outermost first.
    pub fn record(&self, origin: Origin, stacks: &[(Vec<u64>, u64)]) {
        let image = Image::read(&std::fs::File::open(self.path("program")).unwrap()).unwrap();
        let mut profile = Profile::default();
        profile.about.origin = origin;
        let file = profile.files.push(File {
            path: self.path("program").to_str().unwrap().into(),
            build_id: image.build_id().to_vec(),
            stamp: image.stamp(),
            ..File::default()
        });
        let mut samples = Vec::new();
        for (offsets, count) in stacks {
            let add = |&offset| profile.locations.push(Location::new(file, offset));
            let locations: Vec<_> = offsets.iter().map(add).collect();
            Namer::default().name(&mut profile, &image, &locations);
            samples.push((profile.stacks.intern_all(locations).unwrap(), *count));
        }
        self.save(profile, &samples);
    }

    /// Writes `oxprof.data`, with a millisecond for each sample.
    pub fn save(&self, mut profile: Profile, samples: &[(StackId, u64)]) {
        let event = profile.events.push(Event {
            name: "timer".into(),
            ..Event::default()
        });
        let (process, name) = (profile.processes.push(Process::default()), "program".into());
        let thread = profile.threads.push(Thread {
            process,
            tid: 1,
            name,
        });
        let mut writer = Writer::create(&self.path("oxprof.data")).unwrap();
        for &(stack, count) in samples {
            let sample = Sample {
                time: 0,
                cpu: None,
                event,
                thread,
                stack,
                end: StackEnd::Whole,
                count,
                cost: count * 1_000_000,
                state: ThreadState::Running,
                record: None,
            };
            profile.counts.recorded += count;
            writer.sample(&profile, &sample).unwrap();
        }
        writer.finish(&profile).unwrap();
    }

    pub fn instructions(&self, objdump: &str, symbol: &str) -> Vec<Instruction> {
        let listing = format!("{objdump} -F --no-show-raw-insn --disassemble={symbol} program");
        let listing = self.sh(&listing);
        let hex = |text: &str| u64::from_str_radix(text.trim(), 16).unwrap();
        let heading = format!(" <{symbol}> (File Offset: 0x");
        let heading = listing
            .lines()
            .find_map(|line| line.strip_suffix("):")?.split_once(&heading));
        let distance = heading.map(|(address, offset)| hex(address) - hex(offset));
        let lines = listing.lines().filter_map(|line| line.split_once(":\t"));
        let instructions = lines.map(|(address, text)| Instruction {
            address: hex(address),
            offset: hex(address) - distance.unwrap(),
            text: text.into(),
        });
        instructions.collect()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path(name), text).unwrap();
    }

    /// Runs a shell script in an empty environment, so that none of the user's servers, proxies or
    /// caches is used.
    pub fn output(&self, script: &str) -> Output {
        let mut shell = Command::new("bash");
        shell
            .arg("-ec")
            .arg(format!("oxprof() {{ \"$OXPROF\" \"$@\"; }}; {script}"));
        shell
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        shell
            .env("HOME", self.0.path())
            .env("OXPROF", env!("CARGO_BIN_EXE_oxprof"));
        shell.stdin(std::process::Stdio::null());
        shell.current_dir(self.0.path()).output().unwrap()
    }

    /// Runs `script`, checks whether it `succeeds`, and returns its standard output and standard
    /// error.
    pub fn run(&self, script: &str, succeeds: bool) -> (String, String) {
        let output = self.output(script);
        let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert_eq!(output.status.success(), succeeds, "{script}\n{out}{errors}");
        (out, errors)
    }

    pub fn sh(&self, script: &str) -> String {
        self.run(script, true).0
    }

    /// Runs a script that must fail, and returns the single line of its error.
    pub fn refusal(&self, script: &str) -> String {
        let (out, errors) = self.run(script, false);
        assert!(
            out.is_empty() && errors.lines().count() == 1,
            "{out}{errors}"
        );
        errors
    }

    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.sh(&format!("oxprof annotate --json {arguments}"))).unwrap()
    }
}

/// Returns the lines of `text` that contain `part`, with each run of spaces reduced to one.
pub fn rows(text: &str, part: &str) -> Vec<String> {
    let lines = text.lines().filter(|line| line.contains(part));
    lines
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect()
}
