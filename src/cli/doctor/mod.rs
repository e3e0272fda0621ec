//! `rankwise doctor`: checks each node as a job would find it, and then how fast the nodes exchange.

mod group;
mod node;

use std::io::Write;
use std::time::Duration;

use clap::{Args, ValueEnum};
use rankwise_kernels::cuda::Device;
use rankwise_launcher::{Console, Demand, Error, Hosts, Job, Site};

use self::node::{Finding, Report};
use super::exit::Status;
use super::hosts::HostOptions;
use super::ranks;

/// The arguments that make a node print how many GPUs it has.
pub const COUNT_GPUS: [&str; 3] = ["doctor", "--probe", "gpus"];

/// NCCL's start-up has no limit of its own.
const GPU_TIMEOUT: Duration = Duration::from_secs(90);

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
            Some(Probe::Group) => {
                return Ok(ranks::conclude(group::examine(self.hosts.interface).map(|()| Status::SUCCESS), None));
            }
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
                        findings.push(node::check_library(
                            rankwise::backend::cuda::NCCL_LIBRARY,
                            has_nccl,
                            "nvidia-nccl-cu13",
                        ));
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
        let forms_group = gpus.len() > 1 && gpus.len() == hosts.list().len() && job[0].cure.is_none();
        sections.push(("jobs".into(), job));
        for (name, findings) in &sections {
            writeln!(std::io::stdout(), "{name}")?;
            findings.iter().try_for_each(Finding::print)?;
        }
        let fault = if forms_group { check_group(&hosts, site, !gpus.contains(&0))? } else { None };
        fault.iter().try_for_each(Finding::print)?;
        let mut findings = sections.iter().flat_map(|(_, findings)| findings).chain(&fault);
        Ok(if findings.any(|finding| finding.cure.is_some()) { Status::FAILURE } else { Status::SUCCESS })
    }
}

/// Runs one rank on each host, which prints what it finds, and returns the fault if it fails.
fn check_group(hosts: &Hosts, site: Site, on_gpus: bool) -> anyhow::Result<Option<Finding>> {
    let layout = hosts.lay_out(&Demand { per_node: Some(vec![1; hosts.list().len()]), ..Demand::default() })?;
    let args = ["doctor", "--probe", "group"].map(Into::into).into();
    let for_gpus = if on_gpus { GPU_TIMEOUT } else { Duration::ZERO };
    let (console, timeout) = (Console::Leader, Some(site.node_timeout + 2 * group::TIMEOUT + for_gpus));
    let job = Job { program: None, args, layout, site, log_dir: None, console, max_restarts: 0, timeout, drain: None };
    let problem = match job.run() {
        Ok(outcome) if outcome.status() == 0 => return Ok(None),
        Ok(outcome) => outcome.report().unwrap_or_else(|| "the check was interrupted".into()),
        Err(error) => error.to_string(),
    };
    let cure = "allow TCP between the nodes on all ports, and name a network that they share with --interface";
    Ok(Some(Finding::fault(format!("the nodes cannot exchange: {problem}"), cure)))
}
