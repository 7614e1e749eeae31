//! `wait`: until some file matches.

use std::{cell::RefCell, time::Duration};

use futures_util::future::join_all;
use relayfile_state::RelPath;
use tokio::time::sleep;

use super::{
    Context,
    log::{anchored, shown},
    mirrors::Target,
    print_json,
};
use crate::{
    args::WaitArgs,
    control::Request,
    exit::{Exit, Fault, Result},
    link::Link,
    output, settings,
};

/// How often to look for a mirror that has yet to start.
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// With no daemon, how often this process asks the service itself. In between, a daemon can start.
const ASK_EVERY: Duration = Duration::from_secs(1);

/// The first file that any mirror has found, or else the last thing that stood in the way.
type Finding = RefCell<Option<Result<()>>>;

pub async fn run(context: &Context, args: WaitArgs) -> Result<Exit> {
    let (limit, finding) = (settings::positive(args.timeout), Finding::default());
    // A request to stop lets each mirror's engine, if it is in this process, end in order.
    let deadline = async {
        context.stop.unless_requested(sleep(limit.unwrap_or(Duration::MAX))).await;
        context.stop.request();
    };
    let search = async {
        search(context, &args, &finding).await;
        context.stop.request();
    };
    tokio::join!(deadline, search);
    let why = match finding.into_inner() {
        Some(Err(fault)) if fault.exit == Exit::Unfinished => format!("; {fault}"),
        Some(ended) => return ended.map(|()| Exit::Done),
        None => String::new(),
    };
    Err(Fault::unfinished(format!("no file has matched {} yet{why}", args.patterns.join(" or "))))
}

/// The mirrors are chosen anew for each look: a mount may meanwhile have put one under review.
async fn search(context: &Context, args: &WaitArgs, finding: &Finding) {
    while !context.stop.is_requested() {
        let pause = match context.select(&[]).await {
            Ok(mirrors) => {
                let several = mirrors.len() > 1;
                let look = |(target, _)| look(context, target, (args, several), finding);
                let are_live = join_all(mirrors.into_iter().map(look)).await;
                if are_live.contains(&false) { ASK_EVERY } else { Duration::ZERO }
            }
            Err(fault) => {
                note(context, finding, Err(fault));
                LOOK_EVERY
            }
        };
        context.stop.unless_requested(sleep(pause)).await;
    }
}

/// Returns whether a daemon answered, which has then waited for a while itself.
async fn look(
    context: &Context,
    target: Target,
    (args, several): (&WaitArgs, bool),
    finding: &Finding,
) -> bool {
    let find = async |link: &mut Link| {
        let request = Request::Find(anchored(&args.patterns, link.dir()), context.patience(None));
        let (found, is_live): (Option<RelPath>, bool) = link.query(request).await?;
        match found.filter(|_| !context.stop.is_requested()) {
            Some(path) if args.format.json => {
                note(context, finding, print_json(link.dir(), serde_json::json!({ "path": path })));
            }
            Some(path) => note(context, finding, output::line(shown(link.dir(), &path, several))),
            None => drop(finding.borrow_mut().take_if(|_| !context.stop.is_requested())),
        }
        Ok(is_live)
    };
    let looked = context.link(target).run(&context.stop, find).await;
    looked.map_err(|fault| note(context, finding, Err(fault))).unwrap_or(false)
}

/// Anything but a fault that may pass ends the wait.
fn note(context: &Context, finding: &Finding, ended: Result<()>) {
    if context.stop.is_requested() {
        return;
    }
    if !ended.as_ref().is_err_and(|fault| fault.exit == Exit::Unfinished) {
        context.stop.request();
    }
    finding.replace(Some(ended));
}
