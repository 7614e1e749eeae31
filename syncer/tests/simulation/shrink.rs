//! Cutting a failing trace down to the steps that matter, by delta debugging.

use crate::{
    trace::Step,
    verdict::Property,
    world::{Run, World},
};

/// A run that breaks the same property, and from which no step, nor two neighbours, can be taken.
pub fn shrink(mut best: Run, property: Property) -> Run {
    let fails = |steps: &[Step]| {
        let run = World::replay(steps, false);
        run.fault(property).is_some().then_some(run)
    };
    loop {
        let before = best.trace.0.len();
        let halves =
            std::iter::successors(Some(before / 2), |size| (*size > 4).then_some(size / 2));
        for size in halves.chain([2, 1]).filter(|size| *size > 0) {
            let mut start = 0;
            while start + size <= best.trace.0.len() {
                let steps = &best.trace.0;
                match fails(&[&steps[..start], &steps[start + size..]].concat()) {
                    Some(run) => best = run,
                    None => start += if size > 2 { size } else { 1 },
                }
            }
        }
        if best.trace.0.len() == before {
            return best;
        }
    }
}
