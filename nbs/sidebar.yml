website:
  sidebar:
    contents:
      - index.ipynb
      - section: How to
        contents: [howto/01_your_model.ipynb, howto/02_your_scans.ipynb, howto/03_deployment.ipynb]
      - section: Worked runs
        contents:
          [runs/00_method.ipynb, runs/01_solvers.ipynb, runs/02_lesions.ipynb, runs/03_photographs.ipynb,
           runs/04_targets.ipynb, runs/05_speed.ipynb, runs/06_gpu.ipynb]
      - section: 1. Mathematics
        contents:
          [01_coverage.ipynb, 02_gumbel.ipynb, 03a_problem.ipynb, 03b_select.ipynb, 04_pruner.ipynb,
           05_subspace.ipynb, 06_guarantee.ipynb]
      - section: 2. Scans and batches
        contents:
          [00_checks.ipynb, data/01_reading.ipynb, data/02_geometry.ipynb, data/03_pictures.ipynb,
           data/04_dicom_headers.ipynb, data/05_dicom.ipynb, data/06_volumes.ipynb, data/07_scans.ipynb,
           data/08_alignment.ipynb, data/09_masks.ipynb, data/10_tables.ipynb, data/11_collection.ipynb,
           data/12_pairing.ipynb, data/13_patients.ipynb, data/14_preprocess.ipynb, data/15_tensors.ipynb,
           12_batches.ipynb, 13_storage.ipynb, 14_kernels.ipynb]
      - section: 3. Backbones
        contents:
          [20_layers.ipynb, 21_translate.ipynb, 22_backbones.ipynb, 22b_published.ipynb, 23_huggingface.ipynb, 24_scorers.ipynb,
           25_gates.ipynb, 26_model.ipynb, 27_samples.ipynb, 28_hub.ipynb]
      - section: 4. Tokens
        contents:
          [29a_head.ipynb, 29b_objectives.ipynb, 29c_screening.ipynb, 30_calibration.ipynb, 31_repair.ipynb,
           32_lesions.ipynb, 33_readout.ipynb, 34_recall.ipynb, 35_tokens.ipynb]
      - section: 5. Heads, width and depth
        contents: [40_heads.ipynb, 41_restore.ipynb, 42_importance.ipynb, 43_width.ipynb, 44_depth.ipynb]
      - section: 6. Checkpoints and evidence
        contents:
          [50_blueprint.ipynb, 51_checkpoint.ipynb, 52_timing.ipynb, 53_metrics.ipynb, 54_evaluation.ipynb, 55_plots.ipynb]
      - section: 7. A speed target
        contents: [60_costs.ipynb, 61_search.ipynb, 62_specialist.ipynb]
      - section: 8. Collections and commands
        contents: [69_shards.ipynb, 70_embedding.ipynb, 71_cli.ipynb, 72_main.ipynb]
      - 80_reference.ipynb
