// SPDX-License-Identifier: MIT OR Apache-2.0

//! Traces from the model decode to what the model did, and to what perf makes of them.

use crate::container::*;
use crate::model::{BASE, Core, ENTRY, Program, elf};
use crate::{Branch, Lab, Stack, assert_same};

/// Debian 12's perf finds a thread's trace only if its records name no CPU.
const NO_CPU: u32 = u32::MAX;

/// A container in which process 100 runs `program`.
pub fn session(lab: &Lab, machine: Machine, program: &Program) -> Container {
    let mut file = Container::traced(machine);
    file.exec(100, "one");
    program.install(lab, "one", &mut file);
    file.start();
    file
}

/// Leaves out starts and breaks.
pub fn taken(branches: &[(u32, Branch)]) -> Vec<(u32, Branch)> {
    let real = |&(_, (from, to)): &(u32, Branch)| from != 0 && to != 0;
    branches.iter().copied().filter(real).collect()
}

fn by_thread(branches: &[(u32, Branch)]) -> Vec<(u32, Branch)> {
    let mut branches = taken(branches);
    branches.sort_by_key(|&(tid, _)| tid);
    branches
}

#[test]
fn each_kind_of_trace_unit_gives_the_branches_that_ran() {
    let machines = [
        (0, false, 0, 0),
        (1, false, CONTEXT_ID | BROADCAST, 0),
        (1, false, RETURN_STACK, 0),
        (1, true, VMID | RETURN_STACK, 0),
        (2, true, CONTEXT_ID, 0),
        (1, false, CONTEXT_ID, 8),
        (1, true, VMID | RETURN_STACK, 8),
    ];
    for (seed, (header, ete, config, speculation)) in (0..).zip(machines) {
        let machine = Machine {
            header,
            ete,
            config,
            speculation,
            ..Machine::default()
        };
        let (lab, program) = (Lab::new(), Program::random(seed));
        let mut file = session(&lab, machine, &program);
        file.cpu = NO_CPU;
        let mut core = Core::new(machine, seed);
        core.interrupts = true;
        core.sync().resume(&program, 100).run(2000);
        core.resume(&program, 100).run(2000);
        if ete {
            file.trace(UNFRAMED, &[&core.packets]);
        } else {
            file.trace(FRAMED, &[&frames(&[(0x10, &core.packets)])]);
        }
        file.exit();
        lab.write("trace", file.finish());
        let (ours, warnings) = lab.our_branches("trace");
        assert_eq!(warnings, "", "{machine:?}");
        assert_same(&taken(&ours), &taken(&core.branches));
        assert_same(&ours[..core.branches.len()], &core.branches);
        // Debian 12's perf knows header version 1 best.
        if header == 1 {
            assert_same(&taken(&lab.branches("-i trace --itrace=Zb")), &taken(&ours));
        }
    }
}

#[test]
fn source_addresses_stand_for_untaken_branches() {
    let machine = Machine {
        header: 1,
        ete: true,
        ..Machine::default()
    };
    let (lab, program) = (Lab::new(), Program::random(1));
    let mut file = session(&lab, machine, &program);
    let mut core = Core::new(machine, 1);
    core.sources = true;
    core.sync().resume(&program, 100).run(3000);
    file.trace(UNFRAMED, &[&core.packets]);
    lab.write("trace", file.finish());
    assert_same(&lab.our_branches("trace").0, &core.branches);
}

#[test]
fn stacks_are_perfs_and_a_gap_empties_them() {
    for speculation in [0, 8] {
        let machine = Machine {
            header: 1,
            speculation,
            ..Machine::default()
        };
        let (lab, program) = (Lab::new(), Program::random(2));
        let mut file = session(&lab, machine, &program);
        file.cpu = NO_CPU;
        let mut core = Core::new(machine, 2);
        core.interrupts = true;
        core.sync().resume(&program, 100).run(900);
        core.overflow().sync().resume(&program, 100).run(900);
        core.resume(&program, 100).run(900);
        file.trace(UNFRAMED, &[&core.packets]);
        file.exit();
        lab.write("trace", file.finish());
        let (_, warnings) = lab.run("oxprof inject --itrace=i37il16 -i trace -o ours");
        assert!(warnings.contains("overflows"), "{warnings}");
        let ours = lab.stacks("ours");
        let mut done = 0;
        for stack in &ours {
            done += stack.period as usize;
            assert_eq!(stack.ip, core.executed[done - 1]);
        }
        assert_eq!(done, core.executed.len());
        let stretches = core.branches.split(|&(_, (from, to))| from == 0 || to == 0);
        let stretches: Vec<Vec<Branch>> = stretches
            .map(|stretch| stretch.iter().rev().map(|&(_, branch)| branch).collect())
            .collect();
        for Stack { branches, .. } in ours.iter().filter(|stack| !stack.branches.is_empty()) {
            let holds = |all: &Vec<Branch>| all.windows(branches.len()).any(|run| run == branches);
            assert!(stretches.iter().any(holds), "{branches:x?} spans a gap");
        }
        lab.run("perf inject --itrace=Zi37il16 --strip -i trace -o perfs");
        assert_same(&ours, &lab.stacks("perfs"));
    }
}

/// Two processes with different code at one address, and a thread, take turns on two CPUs.
fn two_cpus(lab: &Lab, machine: Machine) -> (Container, [Core; 2]) {
    let (one, two) = (Program::random(3), Program::random(4));
    let mut file = session(lab, machine, &one);
    file.per_cpu = true;
    file.fork(100, 101);
    file.exec(200, "two");
    two.install(lab, "two", &mut file);
    let mut cores = [Core::new(machine, 5), Core::new(machine, 6)];
    for turn in 0..3 {
        for (cpu, program, tid) in [(0, &one, 100), (0, &two, 200), (1, &one, 101)] {
            if turn == 0 && tid != 200 {
                cores[cpu].sync();
            }
            let ticks = 1_000_000 + 1000 * turn + u64::from(tid);
            cores[cpu]
                .resume(program, tid)
                .run(1)
                .timestamp(ticks)
                .run(300);
        }
    }
    (file, cores)
}

fn assert_two_cpus(lab: &Lab, file: &Container, cores: &[Core; 2]) {
    lab.write("trace", file.finish());
    let (ours, warnings) = lab.our_branches("trace");
    assert_eq!(warnings, "");
    let expected = [&cores[0].branches[..], &cores[1].branches].concat();
    assert_same(&by_thread(&ours), &by_thread(&expected));
    let (places, _) = lab.run("perf script -i b -F pid,tid,cpu");
    let mut places: Vec<_> = places.lines().map(|line| line.replace(' ', "")).collect();
    places.sort();
    places.dedup();
    assert_eq!(places, ["100/100[000]", "100/101[001]", "200/200[000]"]);
}

#[test]
fn context_ids_choose_the_process_when_cpus_share_a_sink() {
    let config = CONTEXT_ID | TIMESTAMPS;
    let machine = Machine {
        header: 1,
        extra_cpus: 1,
        config,
        ..Machine::default()
    };
    let lab = Lab::new();
    let (mut file, cores) = two_cpus(&lab, machine);
    let mixed = frames(&[(0x10, &cores[0].packets), (0x12, &cores[1].packets)]);
    file.trace(FRAMED, &[&mixed]);
    assert_two_cpus(&lab, &file, &cores);
}

#[test]
fn each_cpu_may_have_an_unframed_buffer() {
    let machine = Machine {
        header: 1,
        extra_cpus: 1,
        ete: true,
        config: VMID,
        ..Machine::default()
    };
    let lab = Lab::new();
    let (mut file, cores) = two_cpus(&lab, machine);
    for (cpu, core) in (0..).zip(&cores) {
        file.cpu = cpu;
        file.trace(UNFRAMED, &[&core.packets]);
    }
    assert_two_cpus(&lab, &file, &cores);
    // Debian 12's perf gives branches to the thread that it has decoded ahead to.
    let sorted = |arguments| {
        let all = taken(&lab.branches(arguments)).into_iter();
        let mut all: Vec<_> = all.map(|(_, branch)| branch).collect();
        all.sort_unstable();
        all
    };
    assert_same(&sorted("-i b"), &sorted("-i trace --itrace=b"));
}

#[test]
fn hardware_id_records_override_the_header() {
    let machine = Machine {
        header: 2,
        extra_cpus: 1,
        config: CONTEXT_ID,
        ..Machine::default()
    };
    let lab = Lab::new();
    let (mut file, cores) = two_cpus(&lab, machine);
    for (cpu, id) in [(1, 0x10), (0, 0x12)] {
        file.cpu = cpu;
        file.hardware_id(id, None);
    }
    let mixed = frames(&[(0x12, &cores[0].packets), (0x10, &cores[1].packets)]);
    file.trace(FRAMED, &[&mixed]);
    assert_two_cpus(&lab, &file, &cores);

    // With a sink each, two units may have one ID.
    let (mut file, cores) = two_cpus(&lab, machine);
    for (cpu, core) in (0..).zip(&cores) {
        file.cpu = cpu;
        file.hardware_id(1, Some(0xabc + u64::from(cpu)));
        file.trace(FRAMED, &[&frames(&[(1, &core.packets)])]);
    }
    assert_two_cpus(&lab, &file, &cores);
}

#[test]
fn each_piece_is_decoded_with_the_mappings_of_its_time() {
    let (lab, machine) = (Lab::new(), Machine::default());
    let programs = [Program::random(7), Program::random(8), Program::random(9)];
    let mut file = session(&lab, machine, &programs[0]);
    let mut core = Core::new(machine, 7);
    let mut piece = |file: &mut Container, program| {
        core.sync().resume(program, file.tid).run(500);
        file.trace(UNFRAMED, &[&std::mem::take(&mut core.packets)]);
    };
    piece(&mut file, &programs[0]);
    file.fork(300, 300);
    programs[1].install(&lab, "two", &mut file);
    file.start();
    piece(&mut file, &programs[1]);
    (file.pid, file.tid) = (300, 300);
    file.start();
    piece(&mut file, &programs[0]);
    file.exec(300, "three");
    programs[2].install(&lab, "three", &mut file);
    file.start();
    piece(&mut file, &programs[2]);
    lab.write("trace", file.finish());
    assert_same(&lab.our_branches("trace").0, &core.branches);
}

#[test]
fn a_mapping_that_changes_within_a_piece_takes_timestamps() {
    for shares_clock in [true, false] {
        let machine = Machine {
            header: 2,
            config: TIMESTAMPS,
            shares_clock,
            ..Machine::default()
        };
        let (lab, one, two) = (Lab::new(), Program::random(10), Program::random(11));
        let mut file = session(&lab, machine, &one);
        let mut core = Core::new(machine, 10);
        core.sync()
            .timestamp(file.time / 4)
            .resume(&one, 100)
            .run(500);
        two.install(&lab, "two", &mut file);
        core.timestamp(file.time / 4).resume(&two, 100).run(500);
        file.trace(UNFRAMED, &[&core.packets]);
        lab.write("trace", file.finish());
        if shares_clock {
            assert_same(&lab.our_branches("trace").0, &core.branches);
        } else {
            lab.refuses("oxprof inject --itrace=b -i trace -o out", "where both");
        }
    }
}

#[test]
fn bytes_are_found_in_split_unclaimed_and_overwritten_buffers() {
    let (lab, machine, program) = (Lab::new(), Machine::default(), Program::random(12));
    let mut file = session(&lab, machine, &program);
    let mut core = Core::new(machine, 12);
    let mut piece = || {
        core.sync().resume(&program, 100).run(300);
        std::mem::take(&mut core.packets)
    };
    file.trace(UNFRAMED | TRUNCATED, &[&piece(), &piece()]);
    let (claimed, unclaimed) = (piece(), piece());
    file.aux(0x10000, claimed.len() as u64, UNFRAMED);
    file.store(0x10000, &[claimed, unclaimed].concat());
    file.aux(0x20000, 0x100, UNFRAMED);
    let snapshot = piece();
    file.aux(
        0x30000 + snapshot.len() as u64,
        snapshot.len() as u64,
        UNFRAMED | OVERWRITTEN,
    );
    file.store(0x30000, &snapshot);
    lab.write("trace", file.finish());
    let (ours, warnings) = lab.our_branches("trace");
    assert_same(&ours, &core.branches);
    assert!(
        warnings.contains("256 bytes") && warnings.contains("full"),
        "{warnings}"
    );
}

#[test]
fn thumb_instructions_have_their_own_sizes() {
    let lab = Lab::new();
    // 40 times `nop; nop.w`, then `b .-240`.
    let mut code = [0x00, 0xbf, 0xaf, 0xf3, 0x00, 0x80].repeat(40);
    code.extend([0x86, 0xe7, 0x00, 0xbf]);
    lab.write("thumb", elf(40, &code));
    let mut file = Container::traced(Machine::default());
    file.exec(100, "thumb");
    file.map("./thumb", BASE, 0x1000, 0);
    let mut core = Core::new(Machine::default(), 0);
    core.sync()
        .packets
        .extend([0x04, 0x83, 0x00, 0x01, 0x40, 0x00, 0x20, 0xf7, 0xf7]);
    file.trace(UNFRAMED, &[&core.packets]);
    lab.write("trace", file.finish());
    lab.run("oxprof inject --itrace=i1il1 -i trace -o ours");
    let stacks = lab.stacks("ours");
    let ips: Vec<_> = stacks.iter().map(|stack| stack.ip).collect();
    let pass: Vec<_> = (0..81).map(|n| ENTRY + n / 2 * 6 + n % 2 * 2).collect();
    assert_same(&ips[..162], &pass.repeat(2));
    assert_eq!(stacks[81].branches, [(ENTRY + 240, ENTRY)]);
}

#[test]
fn other_samples_stay_unless_stripped_even_if_records_had_no_event_id() {
    let (lab, machine, program) = (Lab::new(), Machine::default(), Program::random(13));
    let mut file = Container::traced(machine);
    file.identified = false;
    file.exec(100, "one");
    program.install(&lab, "one", &mut file);
    file.sample(&[(0, ENTRY + 0x400)]);
    let mut core = Core::new(machine, 13);
    core.sync().resume(&program, 100).run(1000);
    file.trace(UNFRAMED, &[&core.packets]);
    lab.write("trace", file.finish());
    for (strip, others) in [("--strip", 0), ("", 1)] {
        lab.run(&format!(
            "oxprof inject --itrace=i100i {strip} -i trace -o ours"
        ));
        let (script, _) = lab.run("perf script -i ours -F comm,ip,dso");
        assert_eq!(script.lines().count(), core.executed.len() / 100 + others);
        assert_eq!(script.matches("400500 (").count(), others);
        let named = |line: &str| line.trim().starts_with("one ") && line.ends_with("/one)");
        assert!(script.lines().all(named), "{script}");
    }
}

#[test]
fn calls_and_returns_can_be_asked_for_alone() {
    let (lab, machine, program) = (Lab::new(), Machine::default(), Program::random(14));
    let mut file = session(&lab, machine, &program);
    let mut core = Core::new(machine, 14);
    core.sync().resume(&program, 100).run(2000);
    file.trace(UNFRAMED, &[&core.packets]);
    lab.write("trace", file.finish());
    let code = program.elf();
    let is_call = |word: &[u8]| word[3] & 0xfc == 0x94 || word[2..] == [0x3f, 0xd6];
    for spec in ["c", "r"] {
        lab.run(&format!("oxprof inject --itrace={spec} -i trace -o ours"));
        let mut expected = taken(&core.branches);
        expected.retain(
            |(_, (from, _))| match &code[(from - BASE) as usize..][..4] {
                word if spec == "c" => is_call(word),
                word => word[2..] == [0x5f, 0xd6],
            },
        );
        assert_same(&taken(&lab.branches("-i ours")), &expected);
    }
}
