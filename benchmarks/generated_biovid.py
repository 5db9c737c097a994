"""Files in the layout of the BioVid download, filled with noise. The real ones need a licence."""

import numpy as np

HEADER = "time\tgsr\tecg\temg_trapezius\temg_corrugator\temg_zygomaticus"
CLASSES = ("BL1", "PA1", "PA2", "PA3", "PA4")


def write_biovid_dataset(root, subject_count, files_per_class, part="A", signal_directory="biosignals_raw"):
    rng = np.random.default_rng(0)
    row_format = "%.3f\t%.6f\t%.4f\t%.5f\t" + ("%.5f\t%.5f\n" if part == "B" else "%d\t%d\n")
    for subject_index in range(subject_count):
        name = f"{71309 + subject_index:06}_w_21"
        (root / signal_directory / name).mkdir(parents=True)
        for level, label in enumerate(CLASSES):
            for sample in range(files_per_class):
                values = rng.normal([0, 5 + level, 0, 0, 0, 0], [0, 0.1, 200, 10 + 5 * level, 5, 5], (2816, 6))
                values[:, 0] = np.arange(2816) * 1e6 / 512
                values[:, 4:] *= part == "B"
                text = HEADER + "\n" + row_format * len(values) % tuple(values.ravel().tolist())
                (root / signal_directory / name / f"{name}-{label}-{sample:03}_bio.csv").write_text(text)
    return root
