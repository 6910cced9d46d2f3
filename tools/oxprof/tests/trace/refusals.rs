// SPDX-License-Identifier: MIT OR Apache-2.0

//! What is missing, mismatched or damaged is named.

use crate::builder::words;
use crate::container::{Container, FRAMED, Machine, UNFRAMED, frames};
use crate::decoding::{session, taken};
use crate::model::{BASE, Core, Program, elf};
use crate::{Lab, Random, assert_same};

const INJECT: &str = "oxprof inject --itrace=i100il8 -i trace -o out";

fn simple(lab: &Lab, machine: Machine) -> (Container, Core) {
    let program = Program::random(30);
    let mut core = Core::new(machine, 30);
    core.interrupts = true;
    core.sync().resume(&program, 100).run(2000);
    (session(lab, machine, &program), core)
}

#[test]
fn a_missing_or_mismatched_binary_is_named() {
    let lab = Lab::new();
    let (mut file, core) = simple(&lab, Machine::default());
    file.trace(UNFRAMED, &[&core.packets]);
    lab.write("trace", file.finish());
    std::fs::create_dir(lab.path("moved")).unwrap();
    std::fs::rename(lab.path("one"), lab.path("moved/one")).unwrap();
    lab.refuses(INJECT, "/one was not found");
    lab.refuses("oxprof report -i trace", "/one was not found");
    lab.run(&format!("{INJECT} --symbol-dir moved"));

    lab.write("one", Program::random(31).elf());
    lab.refuses(INJECT, "/one does not match the trace");
    lab.write("one", elf(62, &[0x90; 800]));
    lab.refuses(INJECT, "/one is not an Arm binary");
    lab.write("one", lab.read("moved/one"));
    file.build_id(lab.path("one").to_str().unwrap(), [7; 20]);
    lab.write("trace", file.finish());
    lab.refuses(INJECT, "/one is not the build that was profiled");
}

#[test]
fn code_that_cannot_be_read_is_a_gap_and_a_warning() {
    let lab = Lab::new();
    let (mut file, mut core) = simple(&lab, Machine::default());
    file.map("/nowhere/libgone.so", BASE + 0x10000, 0x1000, 0);
    for address in [BASE + 0x10000, 0xdead_0000] {
        core.packets.push(0x04);
        core.address(0x9d, address);
        core.packets.extend([0xf7, 0xf6]);
    }
    core.resume(&Program::random(30), 100).run(500);
    file.trace(UNFRAMED, &[&core.packets]);
    lab.write("trace", file.finish());
    let (ours, warnings) = lab.our_branches("trace");
    assert_same(&ours, &core.branches);
    assert!(
        warnings.contains("libgone.so") && warnings.contains("0xdead0000"),
        "{warnings}"
    );
}

#[test]
fn a_file_without_usable_trace_is_refused() {
    let lab = Lab::new();
    let (mut file, core) = simple(&lab, Machine::default());
    file.aux(0, 4096, UNFRAMED);
    lab.write("trace", file.finish());
    lab.refuses(INJECT, "4096 bytes of trace");

    let (mut file, _) = simple(&lab, Machine::default());
    file.trace(UNFRAMED, &[&core.packets[12..]]);
    lab.write("trace", file.finish());
    lab.refuses(INJECT, "without a sync point");

    lab.write(
        "trace",
        Container::traced(Machine {
            header: 3,
            ..Machine::default()
        })
        .finish(),
    );
    lab.refuses(INJECT, "version 3");
    let mut file = Container::sampled();
    file.sample(&[(1, 2)]);
    lab.write("trace", file.finish());
    lab.refuses(INJECT, "no CoreSight trace");
    file.record(70, 0, &words(&[1, 0, 0]));
    lab.write("trace", file.finish());
    lab.refuses(INJECT, "not Arm CoreSight");

    let (mut file, _) = simple(&lab, Machine::default());
    file.trace(UNFRAMED, &[&core.packets]);
    lab.write("trace", file.finish());
    lab.refuses(
        "oxprof inject --itrace=i9999999i -i trace -o out",
        "no samples",
    );
    lab.refuses(
        "oxprof inject --itrace=b -i trace -o trace",
        "also an input",
    );
}

#[test]
fn damage_hides_the_trace_up_to_the_next_sync_point() {
    const RESERVED: u8 = 0x84;
    let lab = Lab::new();
    let (mut file, mut core) = simple(&lab, Machine::default());
    let mut hidden = core.packets.clone();
    hidden.insert(25, RESERVED);
    core.packets.extend([RESERVED, 0xf7, 0xf7]);
    core.sync().resume(&Program::random(30), 100).run(500);
    file.trace(UNFRAMED, &[&core.packets]);
    lab.write("trace", file.finish());
    let (ours, warnings) = lab.our_branches("trace");
    assert_same(&taken(&ours), &taken(&core.branches));
    assert!(warnings.contains("damaged packets"), "{warnings}");

    let (mut file, _) = simple(&lab, Machine::default());
    file.trace(UNFRAMED, &[&hidden]);
    lab.write("trace", file.finish());
    lab.refuses(INJECT, "damaged");
}

#[test]
fn cut_files_are_refused_and_no_damage_crashes() {
    let (lab, mut random) = (Lab::new(), Random(32));
    for (framed, speculation) in [(false, 0), (true, 0), (false, 8)] {
        let (mut file, core) = simple(
            &lab,
            Machine {
                speculation,
                ..Machine::default()
            },
        );
        if framed {
            file.trace(FRAMED, &[&frames(&[(0x10, &core.packets)])]);
        } else {
            file.trace(UNFRAMED, &[&core.packets]);
        }
        let whole = file.finish();
        for _ in 0..15 {
            lab.write("trace", &whole[..random.below(whole.len() - 100)]);
            lab.refuses(INJECT, "trace: ");
        }
        for round in 0..100 {
            let mut damaged = whole.clone();
            let reach = if round % 2 == 0 { 900 } else { whole.len() };
            for _ in 0..=random.below(6) {
                damaged[random.below(reach)] = [0, 0xff, random.below(256) as u8][random.below(3)];
            }
            lab.write("trace", damaged);
            let output = lab.attempt(INJECT);
            let err = String::from_utf8_lossy(&output.stderr);
            let clean = output.status.code() == Some(1) && err.lines().count() == 1;
            assert!(
                output.status.success() || clean,
                "{round}: {}: {err}",
                output.status
            );
        }
    }
}

#[test]
fn an_exception_that_is_committed_without_its_address_is_damage() {
    let machine = Machine {
        speculation: 8,
        ..Machine::default()
    };
    let lab = Lab::new();
    let (mut file, mut core) = simple(&lab, machine);
    core.packets.extend([0x06, 0x1d, 0x2d, 0x01]);
    file.trace(UNFRAMED, &[&core.packets]);
    lab.write("trace", file.finish());
    lab.refuses(INJECT, "its trace is damaged");
}
