//! `mark`: naming a mirror's present state, and listing and deleting such names.

use relayfile_state::store::Mark;

use super::{Context, conclude, print_json};
use crate::{
    args::MarkArgs,
    control::Request,
    exit::{Exit, Result},
    link::Link,
    output,
};

pub async fn run(context: &Context, args: MarkArgs) -> Result<Exit> {
    let selection = context.select(&[]).await?;
    if let Some(name) = args.name {
        let change = async |link: &mut Link, _| {
            let request = if args.delete { Request::Unmark } else { Request::Mark };
            link.ask(request(name.clone())).await
        };
        return conclude(context.on_each(selection, change).await, args.format);
    }
    let several = selection.len() > 1;
    for (target, _) in selection {
        let dir = target.dir.clone();
        for mark in context.query::<Vec<Mark>>(target, Request::Marks).await? {
            match (args.format.json, several) {
                (true, _) => print_json(&dir, mark)?,
                (_, true) => {
                    output::line(format!("{:.0} {} {}", mark.time, mark.name, dir.display()))?
                }
                _ => output::line(format!("{:.0} {}", mark.time, mark.name))?,
            }
        }
    }
    Ok(Exit::Done)
}
