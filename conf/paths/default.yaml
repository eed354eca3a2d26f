data_dir: data # downloads
log_dir: logs # run folders
