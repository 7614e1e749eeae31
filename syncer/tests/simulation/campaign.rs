//! Many runs, spread over the cores, and a summary of what they found.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    fmt::Write,
    fs,
    ops::Range,
    path::PathBuf,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use parking_lot::Mutex;

use crate::{
    shrink::shrink,
    trace::{Act, Event, Incident, Step},
    verdict::{Branch, Property},
    world::Run,
};

/// Of a thousand runs, how many may end with a line only in a copy that expires, and how many may
/// fail a check of convenience.
#[derive(Clone, Copy)]
pub struct Ceiling {
    pub expiring: usize,
    pub inconvenient: usize,
}

/// Does `job` for each number below `count`, on every core.
pub fn in_parallel(count: usize, job: impl Fn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    let numbers = || std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| numbers().take_while(|number| *number < count).for_each(&job));
        }
    });
}

/// Makes the run of each number, and panics if one breaks a promise or too many fail in a lesser way.
/// Returns the branches that were reached.
pub fn check(
    name: &str,
    numbers: Range<u64>,
    ceiling: Ceiling,
    run: impl Fn(u64) -> Run + Sync,
) -> BTreeSet<Branch> {
    let count = (numbers.end - numbers.start) as usize;
    // For each property, the length and number of the runs that broke it.
    let found = Mutex::new((BTreeMap::<_, BTreeSet<_>>::new(), BTreeSet::new()));
    in_parallel(count, |offset| {
        let number = numbers.start + offset as u64;
        let run = run(number);
        let (failures, reached) = &mut *found.lock();
        for fault in &run.faults {
            failures.entry(fault.property).or_default().insert((run.trace.0.len(), number));
        }
        reached.extend(run.reached);
    });
    let (failures, reached) = found.into_inner();
    let counts: BTreeMap<_, _> = failures.iter().map(|(it, runs)| (*it, runs.len())).collect();
    println!("{name} {numbers:?}: {counts:?}");

    let inconvenient: usize = counts.iter().filter(|it| it.0.is_convenience()).map(|it| it.1).sum();
    let is_over = |found: usize, allowed: usize| found > (allowed * count).div_ceil(1000);
    let mut summary = String::new();
    for (property, runs) in &failures {
        let is_failure = match property {
            Property::Expiring => is_over(runs.len(), ceiling.expiring),
            _ if property.is_convenience() => is_over(inconvenient, ceiling.inconvenient),
            _ => true,
        };
        if is_failure || env::var_os("SIMULATION_LESSER").is_some() {
            let numbers: Vec<_> = runs.iter().map(|(_, number)| *number).collect();
            summary += &describe(*property, &numbers, &run);
        }
    }
    assert!(summary.is_empty(), "\n{summary}");
    reached
}

/// How often the property was broken, and one shrunken trace of each kind among the shortest runs.
fn describe(property: Property, numbers: &[u64], run: &(impl Fn(u64) -> Run + Sync)) -> String {
    let most = env::var("SIMULATION_SHRINK")
        .map_or(4, |it| it.parse().expect("SIMULATION_SHRINK is a number"));
    let some = &numbers[..numbers.len().min(20)];
    let mut summary = format!("== {property:?}: {} runs, such as {some:?}\n", numbers.len());
    let shrunk = Mutex::new(Vec::new());
    in_parallel(numbers.len().min(most), |at| {
        let run = shrink(run(numbers[at]), property);
        shrunk.lock().push((numbers[at], run));
    });
    let (mut shrunk, mut kinds) = (shrunk.into_inner(), BTreeSet::new());
    shrunk.sort_by_key(|(number, run)| (run.trace.0.len(), *number));
    shrunk.retain(|(_, run)| {
        kinds.insert(run.trace.0.iter().filter_map(verb).collect::<BTreeSet<_>>())
    });
    for (number, run) in shrunk {
        let detail = &run.fault(property).expect("it was shrunk as a failure").detail;
        let text = format!("# {property:?}: {detail}\n{}", run.trace);
        writeln!(summary, "# From number {number}\n{text}").unwrap();
        if let Some(folder) = env::var_os("SIMULATION_SAVE").map(PathBuf::from) {
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join(format!("{property:?}-{number}.trace")), text).unwrap();
        }
    }
    summary
}

/// Two traces are of one kind if they have the same verbs, apart from those that every trace has.
fn verb(step: &Step) -> Option<String> {
    let words = match step {
        Step::Wait(_) | Step::Run(..) | Step::Sync(_) | Step::Mount(_, Event::Start(_)) => {
            return None;
        }
        Step::User(_, Act::Write(..) | Act::Save(..)) | Step::Service(Incident::Write(..)) => {
            return None;
        }
        Step::User(..) | Step::Face(..) | Step::Mount(..) | Step::Wire(..) => 2,
        _ => 1,
    };
    step.to_string().split(' ').nth(words).map(String::from)
}
