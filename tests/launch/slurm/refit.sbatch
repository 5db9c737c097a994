#SBATCH --array=0-0
#SBATCH --constraint='ib&fast'
#SBATCH --cpus-per-task=2
#SBATCH --dependency=afterany:12
#SBATCH --exclusive
#SBATCH --export=ALL
#SBATCH --gres=gpu:a100:1
#SBATCH --job-name=bn-0-refit-0.1
#SBATCH --kill-on-invalid-dep=yes
#SBATCH --mem=8G
#SBATCH --output='/scratch/my run/slurm/%A_%a_0_log.out'
#SBATCH --partition=gpu
#SBATCH --requeue
#SBATCH --signal=B:USR2@120
#SBATCH --time=1590
module load apptainer
