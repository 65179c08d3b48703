group: xnli5 # five XNLI languages, chosen by cfbench
task: [xnli_en, xnli_de, xnli_fr, xnli_ru, xnli_tr]
