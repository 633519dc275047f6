//! Finding out this process's rank, from its flags or its launcher.

use std::env;

use ucs::{Result, error};

use crate::options::PlanFlags;
use crate::options::arguments::process_count;

/// The variables for the rank and the size in Open MPI, MPICH, MVAPICH and Slurm. An `mpirun`
/// inside an allocation leaves Slurm's variables set, so those come last. A Slurm batch script has
/// no step size, and so is not taken for a rank.
const LAUNCHERS: [[&str; 2]; 4] = [
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
];

pub(super) struct Launch {
    pub rank: u32,
    /// The number of processes, or `None` to take it from the plan.
    pub processes: Option<u32>,
    pub has_launcher: bool,
}

impl Launch {
    /// With `finds_leader`, the ranks of a launcher need no `--leader`.
    pub(super) fn find(flags: &PlanFlags, finds_leader: bool) -> Result<Self> {
        let launcher = LAUNCHERS.iter().find_map(|names @ [rank, size]| {
            Some((names, env::var(rank).ok()?, env::var(size).ok()?))
        });
        let launch = match (flags.rank, launcher.filter(|(.., size)| size != "1")) {
            (Some(rank), _) => Self { rank, processes: flags.processes, has_launcher: false },
            (None, Some(([rank_name, size_name], rank, size))) => {
                let wrong = |name, text| error!(InvalidParam, "{name} is {text:?}");
                let size =
                    process_count(&size).map_err(|why| wrong(size_name, &size).context(why))?;
                if flags.leader.is_none() && !finds_leader {
                    let advice = "give --leader HOST:PORT, with the host of rank 0";
                    return Err(error!(InvalidParam, "{size} processes were launched; {advice}"));
                }
                if let Some(given) = flags.processes.filter(|&given| given != size) {
                    return Err(error!(
                        InvalidParam,
                        "--processes {given}, but {size_name} is {size}"
                    ));
                }
                Self {
                    rank: rank.parse().map_err(|_| wrong(rank_name, &rank))?,
                    processes: Some(size),
                    has_launcher: true,
                }
            }
            (None, None) if flags.leader.is_some() => {
                return Err(error!(InvalidParam, "--leader needs --rank, or mpirun or srun"));
            }
            (None, None) => Self { rank: 0, processes: flags.processes, has_launcher: false },
        };
        match launch.processes.filter(|&count| launch.rank >= count) {
            Some(count) => Err(error!(InvalidParam, "there is no rank {} of {count}", launch.rank)),
            None => Ok(launch),
        }
    }
}
