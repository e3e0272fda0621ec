//! `rankwise doctor`: checks each node as a job would find it, and then that the nodes can form a group.

mod node;

use std::io::Write;
use std::time::Duration;

use anyhow::Context;
use clap::{Args, ValueEnum};
use rankwise::comm::{self, JoinOptions};
use rankwise_kernels::cuda::Device;
use rankwise_launcher::{Console, Demand, Error, Hosts, Job, Site};

use self::node::{Finding, Report};
use super::exit::Status;
use super::hosts::HostOptions;
use super::ranks;

/// The arguments that make a node print how many GPUs it has.
pub const COUNT_GPUS: [&str; 3] = ["doctor", "--probe", "gpus"];

const GROUP_TIMEOUT: Duration = Duration::from_secs(10);

/// Check GPUs and libraries, here or on every host
#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    hosts: HostOptions,

    #[arg(long, hide = true)]
    probe: Option<Probe>,
}

/// What a copy of this command does on a node.
#[derive(Clone, Copy, ValueEnum)]
enum Probe {
    Gpus,
    Node,
    Group,
}

impl Doctor {
    pub fn run(self) -> anyhow::Result<Status> {
        let mut stdout = std::io::stdout();
        match self.probe {
            None => return self.examine(),
            Some(Probe::Gpus) => writeln!(stdout, "{}", Device::count()?)?,
            Some(Probe::Node) => writeln!(stdout, "{}", serde_json::to_string(&node::examine())?)?,
            Some(Probe::Group) => return Ok(ranks::conclude(self.form_group(), None)),
        }
        Ok(Status::SUCCESS)
    }

    fn examine(&self) -> anyhow::Result<Status> {
        let (hosts, site) = (self.hosts.hosts()?, self.hosts.site()?);
        let read = |answer: Result<String, Error>| anyhow::Ok(serde_json::from_str::<Report>(&answer?)?);
        let reports: Vec<_> = site.survey(hosts.list(), &["doctor", "--probe", "node"]).into_iter().map(read).collect();
        let gpus: Vec<_> = reports.iter().flatten().map(|report| report.gpus).collect();

        let mut sections = Vec::new();
        for (host, report) in hosts.list().iter().zip(reports) {
            let findings = match report {
                Ok(Report { has_nccl, gpus: own, mut findings }) => {
                    if own > 0 && gpus.iter().sum::<usize>() > 1 {
                        findings.push(node::check_library("libnccl.so.2", has_nccl, "nvidia-nccl-cu13"));
                    }
                    findings
                }
                // The launcher's errors hold their own cures.
                Err(error) => vec![Finding::fault(format!("{error:#}"), "")],
            };
            sections.push((host.name.clone(), findings));
        }
        let mut job = vec![node::check_logs()];
        if gpus.contains(&0) && gpus.iter().any(|&count| count > 0) {
            job.push(Finding::fault("only some nodes have GPUs", "leave the others out, or pass --device cpu"));
        }
        if gpus.len() > 1 && gpus.len() == hosts.list().len() && job[0].cure.is_none() {
            job.push(check_group(&hosts, site)?);
        }
        sections.push(("jobs".into(), job));
        print(&sections)
    }

    fn form_group(&self) -> anyhow::Result<Status> {
        let interface = self.hosts.interface.clone();
        let joined = comm::join(&JoinOptions { timeout: GROUP_TIMEOUT, interface, ..JoinOptions::default() })?;
        joined.context("this process was not started as a rank")?.comm.sync(true)?;
        Ok(Status::SUCCESS)
    }
}

/// Runs one rank on each host.
fn check_group(hosts: &Hosts, site: Site) -> anyhow::Result<Finding> {
    let layout = hosts.lay_out(&Demand { per_node: Some(vec![1; hosts.list().len()]), ..Demand::default() })?;
    let (n_nodes, args) = (layout.n_ranks(), ["doctor", "--probe", "group"].map(Into::into).into());
    let (console, timeout) = (Console::Leader, Some(site.node_timeout + 2 * GROUP_TIMEOUT));
    let job = Job { program: None, args, layout, site, log_dir: None, console, max_restarts: 0, timeout, drain: None };
    let problem = match job.run() {
        Ok(outcome) if outcome.status() == 0 => return Ok(Finding::fine(format!("{n_nodes} nodes form a group"))),
        Ok(outcome) => outcome.report().unwrap_or_else(|| "the check was interrupted".into()),
        Err(error) => error.to_string(),
    };
    let cure = "allow TCP between the nodes on all ports, and name a network that they share with --interface";
    Ok(Finding::fault(format!("the nodes cannot form a group: {problem}"), cure))
}

fn print(sections: &[(String, Vec<Finding>)]) -> anyhow::Result<Status> {
    let (mut stdout, mut status) = (std::io::stdout().lock(), Status::SUCCESS);
    for (name, findings) in sections {
        writeln!(stdout, "{name}")?;
        for Finding { text, cure } in findings {
            let mark = if cure.is_some() { "FAULT" } else { "ok" };
            writeln!(stdout, "  {mark:5}  {}", text.replace('\n', "\n       "))?;
            if let Some(cure) = cure {
                status = Status::FAILURE;
                if !cure.is_empty() {
                    writeln!(stdout, "         cure: {cure}")?;
                }
            }
        }
    }
    Ok(status)
}
