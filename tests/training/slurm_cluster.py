"""A real Slurm cluster. Each node has its own network namespace, host name and scratch folder.

Make it only inside `isolation`, as root: the nodes are joined to a bridge there, and end with that namespace.
"""

import os
import re
import secrets
import subprocess
import time

import psutil
import support

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip")
CONTROLLER_IP = "10.0.0.100"
CPUS = 2
POLL_SECONDS = 0.2  # each look at a job starts a process
# The last two lines are the settings under which one failed task ends all the others of its step.
CONFIG = """\
ClusterName=test
SlurmctldHost=controller({controller_ip})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=30
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MpiDefault=none
{nodes}
PartitionName=all Nodes=ALL Default=YES
KillOnBadExit=1
WaitTime=1
"""
# As on Debian, a node's own name leads to a loopback address.
NODE_SCRIPT = """\
hostname {name}
mount --bind {folder}/hosts-{name} /etc/hosts
mount -t tmpfs tmpfs /mnt
ip link set lo up
ip link add uplink type veth peer name {name} netns {parent_pid}
ip address add {ip}/24 dev uplink
ip link set uplink up
exec slurmd -D -N {name}
"""


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


class SlurmCluster:
    def __init__(self, folder, num_nodes):
        self.folder = folder
        self.ips = {f"node{number}": f"10.0.0.{number}" for number in range(1, num_nodes + 1)}
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}
        self.environment["SLURM_CONF"] = str(folder / "slurm.conf")
        nodes = [f"NodeName={name} NodeAddr={ip} CPUs={CPUS} RealMemory=4000" for name, ip in self.ips.items()]
        config = CONFIG.format(folder=folder, controller_ip=CONTROLLER_IP, nodes="\n".join(nodes))
        (folder / "slurm.conf").write_text(config)
        run("ip", "link", "add", "switch", "up", "type", "bridge")
        run("ip", "address", "add", f"{CONTROLLER_IP}/24", "dev", "switch")
        self._start_munge()
        self._start("controller", "unshare", "--uts", "sh", "-ec", "hostname controller; exec slurmctld -D")
        for name in self.ips:
            self._start_node(name)
        support.wait_for(lambda: self.command("sinfo", "--noheader", "--Node", "--format=%t").split() == self._idle)

    @property
    def _idle(self):
        return ["idle"] * len(self.ips)

    def _start(self, name, *command):
        with (self.folder / f"{name}.log").open("w") as log:
            return subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)

    def _start_munge(self):
        (self.folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (self.folder / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        # --force, since other users cannot reach pytest's folder.
        self._start("munge", "munged", "--foreground", "--force", f"--socket={self.folder}/munge.socket", *files)
        support.wait_for((self.folder / "munge.socket").exists)

    def _start_node(self, name):
        (self.folder / f"hosts-{name}").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        script = NODE_SCRIPT.format(name=name, ip=self.ips[name], folder=self.folder, parent_pid=os.getpid())
        node = self._start(name, "unshare", "--net", "--uts", "--mount", "sh", "-ec", script)
        support.wait_for(lambda: name in psutil.net_if_stats() or node.poll() is not None)
        assert node.poll() is None, (self.folder / f"{name}.log").read_text()
        run("ip", "link", "set", name, "up", "master", "switch")

    def command(self, *command):
        return run(*command, env=self.environment, cwd=support.ROOT)

    def submit(self, sbatch_flags, script_flags):
        """Submits launch/slurm.sh, and returns the job."""
        output = self.folder / f"job-{secrets.token_hex(4)}.log"
        output.touch()
        flags = ["--parsable", f"--output={output}", "--export=ALL,TMPDIR=/mnt", *sbatch_flags]
        return Job(self, self.command("sbatch", *flags, "launch/slurm.sh", *script_flags).strip(), output)


class Job:
    def __init__(self, cluster, number, output):
        self.cluster = cluster
        self.number = number
        self._output = output

    @property
    def output(self):
        return self._output.read_text()

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self.cluster.command("scontrol", "show", "job", self.number))[1]

    def until(self, condition):
        def met():
            time.sleep(POLL_SECONDS)
            has_ended = self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")
            result = condition()
            assert result or not has_ended, self.output
            return result

        return support.wait_for(met)

    def until_requeued(self):
        self.until(lambda: self.field("JobState") == "PENDING")

    def start_now(self):
        """Spares it the delay that Slurm imposes after a requeue."""
        self.cluster.command("scontrol", "update", f"JobId={self.number}", "StartTime=now")

    def processes(self):
        """Those on any node that this job started."""
        found = psutil.process_iter(["environ", "cmdline"])
        return [each for each in found if (each.info["environ"] or {}).get("SLURM_JOB_ID") == self.number]
