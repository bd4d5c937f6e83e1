//! Console: how long each page takes to fill in a real browser, with 10,000 partitions.

use siltlog_rig::{Process, Store, chromium, python};

use crate::deployment::Deployment;
use crate::history::{self, TOPIC};
use crate::options::Options;
use crate::report::{Bound, Section, median};
use crate::rounds::alternate;

const PARTITIONS: u32 = 10_000;
const EXTENTS_EACH: u32 = 10;
const GROUP: &str = "behind";
/// The target for each page. A longer wait breaks the user's train of thought.
const MAX_LOAD_SECONDS: f64 = 1.0;

pub fn run(options: &Options, section: &Section) {
    let deployment = Deployment::new(options, Store::proxied());
    history::build(&deployment.store, PARTITIONS, EXTENTS_EACH);
    deployment.siltlog.run(&["group", "reset", GROUP, "--topic", TOPIC, "--to", "3", "--yes"]).success();
    let [(_, rounds)] = &alternate(options.rounds, &[()], |(), round| {
        deployment.store.proxy().model_s3(round.into());
        let (node, mut visit) = (deployment.serve(), python("console_times.py"));
        let times = Process::run(visit.arg(chromium()).args([node.http_address(), TOPIC, GROUP]), []).success();
        eprint!("{times}");
        serde_json::from_str::<Vec<(String, [f64; 2])>>(&times).expect("each page's times")
    })[..] else {
        unreachable!("there is one case")
    };
    let row = |(index, (page, _)): (usize, &(String, _))| {
        let time = |visit: usize, name: &str| {
            let seconds = median(rounds.iter().map(|times| times[index].1[visit]));
            section.target(&format!("{page}, {name}: seconds"), Bound::AtMost(MAX_LOAD_SECONDS), seconds, 2)
        };
        [page.clone(), time(0, "first visit"), time(1, "second visit")]
    };
    section.table(["Seconds until it is filled", "First visit", "Second visit"], rounds[0].iter().enumerate().map(row));
}
