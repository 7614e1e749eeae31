//! Many seeds, spread over the cores, and a summary of what they found.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    fs,
    ops::Range,
    path::Path,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use parking_lot::Mutex;

use crate::{
    generator,
    shrink::shrink,
    trace::{Act, Event, Incident, Step},
    verdict::{Branch, Property},
    world::Run,
};

#[derive(Default)]
pub struct Findings {
    /// The length and seed of each run that broke a property.
    failures: BTreeMap<Property, BTreeSet<(usize, u64)>>,
    /// How many runs reached each branch.
    pub reached: BTreeMap<Branch, u64>,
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

impl Findings {
    pub fn of(seeds: Range<u64>) -> Self {
        let (findings, count) = (Mutex::new(Self::default()), (seeds.end - seeds.start) as usize);
        in_parallel(count, |number| {
            let seed = seeds.start + number as u64;
            let Run { trace, verdict, reached, .. } = generator::run(seed, None, count == 1);
            let mut findings = findings.lock();
            reached
                .into_iter()
                .for_each(|branch| *findings.reached.entry(branch).or_default() += 1);
            if let Err(fault) = verdict {
                findings.failures.entry(fault.property).or_default().insert((trace.0.len(), seed));
            }
        });
        findings.into_inner()
    }

    /// For each broken property, how often, and one shrunken trace of each kind among its `most`
    /// shortest runs. Each of those is also saved in `folder`, if there is one.
    pub fn describe_failures(&self, most: usize, folder: Option<&Path>) -> String {
        let mut summary = String::new();
        for (property, failures) in &self.failures {
            let mut seeds: Vec<_> = failures.iter().map(|(_, seed)| *seed).collect();
            let some = &seeds[..seeds.len().min(20)];
            writeln!(summary, "== {property:?}: {} runs, such as {some:?}", seeds.len()).unwrap();
            seeds.truncate(most);
            for (seed, Run { trace, verdict, .. }) in smallest_of_each_kind(&seeds, *property) {
                let detail = verdict.expect_err("it was shrunk as a failure").detail;
                let text = format!("# {property:?}: {detail}\n{trace}");
                writeln!(summary, "# From seed {seed}\n{text}").unwrap();
                if let Some(folder) = folder {
                    fs::create_dir_all(folder).unwrap();
                    fs::write(folder.join(format!("{property:?}-{seed}.trace")), text).unwrap();
                }
            }
        }
        summary
    }
}

fn smallest_of_each_kind(seeds: &[u64], property: Property) -> Vec<(u64, Run)> {
    let shrunk = Mutex::new(Vec::new());
    in_parallel(seeds.len(), |number| {
        let run = shrink(generator::run(seeds[number], None, false), property);
        shrunk.lock().push((seeds[number], run));
    });
    let (mut shrunk, mut kinds) = (shrunk.into_inner(), BTreeSet::new());
    shrunk.sort_by_key(|(seed, run)| (run.trace.0.len(), *seed));
    shrunk.retain(|(_, run)| {
        kinds.insert(run.trace.0.iter().filter_map(verb).collect::<BTreeSet<_>>())
    });
    shrunk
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
