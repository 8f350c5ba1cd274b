// Whatever becomes of the summary, it does not fail the job.
const finish = process.env.BREAKER_FINISH;
if (finish) {
  require("node:child_process").spawnSync(finish, { stdio: "inherit" });
}
