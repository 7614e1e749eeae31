//! `branches`, `discard` and `revert`, which any mirror of a branch's root can run.

use relayfile_syncer::{
    branch::Summary,
    request::{Patience, counted},
};

use super::{Context, conclude, print_json};
use crate::{
    args::{BranchArgs, WorkArgs},
    control::Request,
    exit::{Exit, Result},
    link::Link,
    output,
};

pub async fn list(context: &Context, args: WorkArgs) -> Result<Exit> {
    let selection = context.select(&[]).await?;
    let several = selection.len() > 1;
    for (target, _) in selection {
        let dir = target.dir.clone();
        let request = Request::Branches(context.patience(args.timeout));
        for branch in context.query::<Vec<Summary>>(target, request).await? {
            if args.format.json {
                print_json(&dir, branch)?;
                continue;
            }
            let Summary { name, agent, time, paths, state, expires_at } = branch;
            let place = if several { format!("{}: ", dir.display()) } else { String::new() };
            let (state, paths) = (output::name(state), counted(paths, "path"));
            output::line(format!(
                "{place}{name}: {state}, {paths}, by {agent} at {time:.0}, kept until {expires_at:.0}"
            ))?;
        }
    }
    Ok(Exit::Done)
}

/// `request` is that of `discard` or of `revert`.
pub async fn change(
    context: &Context,
    BranchArgs { name, work }: BranchArgs,
    request: fn(String, Patience) -> Request,
) -> Result<Exit> {
    let patience = context.patience(work.timeout);
    let ask = async |link: &mut Link, _| link.ask(request(name.clone(), patience)).await;
    conclude(context.on_each(context.select(&[]).await?, ask).await, work.format)
}
